//! A real cluster with TLS, and a caller of each role.

use std::{fs, path::Path};

use fleetcap_sdk::{Client, ClientBuilder};
use fleetcap_transport::{Address, Channel, CredentialSources, tls};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Cluster, Fleet, pki::Authority};

pub const CALLERS: &str = "callers:
  - {name: admin, role: admin, token_file: admin.token}
  - {name: viewer, role: viewer, token_file: viewer.token}
  - {name: agent, role: agent, token_file: agent.token, certificate_names: [pod.example]}
  - {name: batch, role: agent, token_file: batch.token, limits: [vendor], classes: [jobs]}
  - {name: meagre, role: viewer, token_file: meagre.token, max_streams: 2, max_connections: 2}
  - {name: nodes, role: peer, certificate_names: [node.example]}
";
pub const NODE_NAMES: [&str; 2] = ["node.example", "127.0.0.1"];

pub struct Secured {
    pub fleet: Fleet,
    /// Its directory also has the tokens, and `callers.yaml`.
    pub authority: Authority,
}

pub fn token_of(caller: &str) -> String {
    format!("hunter2-{caller}-0123456789")
}

impl Secured {
    pub async fn start(program: impl AsRef<Path>, nodes: usize) -> Self {
        let (authority, mut cluster) =
            (Authority::default(), Cluster::plan(program.as_ref(), nodes).unwrap());
        for caller in ["admin", "viewer", "agent", "batch", "meagre", "wrong"] {
            fs::write(authority.path(&format!("{caller}.token")), token_of(caller) + "\n").unwrap();
        }
        fs::write(authority.path("callers.yaml"), CALLERS).unwrap();
        let ([cert, key], [ca, callers]) =
            (authority.issue(&NODE_NAMES), ["ca.pem", "callers.yaml"].map(|name| authority.path(name)));
        let flags = format!(
            "--tls-cert={cert} --tls-key={key} --tls-ca={ca} --auth-file={callers} --log-level=debug"
        );
        cluster.nodes.iter_mut().for_each(|node| node.flags = flags.split(' ').map(String::from).collect());
        cluster.credentials = sources(&authority, "admin").load().unwrap();
        Self { fleet: Fleet::around(program, cluster).await, authority }
    }

    /// `who` is a caller with a token, the first name in a certificate that has been issued, or nobody.
    pub fn channel(&self, who: &str, address: &Address) -> Channel {
        sources(&self.authority, who).load().unwrap().channel(address.endpoint(), address)
    }

    pub fn client(&self, caller: &str) -> ClientBuilder {
        let builder =
            Client::builder().servers(self.fleet.cluster.servers()).tls_ca(self.authority.ca_file());
        builder.name(caller).token_file(self.authority.path(&format!("{caller}.token")))
    }

    pub fn flags(&self, caller: &str) -> String {
        format!(
            "--tls-ca={} --token-file={}",
            self.authority.path("ca.pem"),
            self.authority.path(&format!("{caller}.token"))
        )
    }

    /// The first node's.
    pub async fn metrics(&self) -> String {
        let address = &self.fleet.cluster.nodes[0].http;
        let mut socket =
            self.https_get("viewer", address, "/metrics", "Connection: close\r\n").await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response
    }

    /// The whole response, up to the end of its head.
    pub async fn https_head(&self, who: &str, address: &Address, path: &str, header: &str) -> Option<String> {
        let (mut socket, mut head) = (self.https_get(who, address, path, header).await?, String::new());
        while !head.ends_with("\r\n\r\n") {
            head.push(socket.read_u8().await.ok()?.into());
        }
        Some(head)
    }

    async fn https_get(
        &self,
        who: &str,
        address: &Address,
        path: &str,
        header: &str,
    ) -> Option<impl tls::Socket + use<>> {
        let sources = sources(&self.authority, who);
        let identity = sources.tls_cert.zip(sources.tls_key).map(|(cert, key)| tls::Identity { cert, key });
        let config =
            tls::client_config(tls::roots_in(&self.authority.ca_file()).unwrap(), identity.as_ref()).unwrap();
        let socket = TcpStream::connect(address.as_str()).await.ok()?;
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
        let mut socket = connector.connect("127.0.0.1".try_into().unwrap(), socket).await.ok()?;
        let token = sources
            .token_file
            .map(|_| format!("Authorization: Bearer {}\r\n", token_of(who)))
            .unwrap_or_default();
        socket
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n{token}{header}\r\n").as_bytes())
            .await
            .ok()?;
        Some(socket)
    }
}

fn sources(authority: &Authority, who: &str) -> CredentialSources {
    let file = |kind| {
        Some(authority.path(&format!("{who}.{kind}")).into())
            .filter(|path: &std::path::PathBuf| path.exists())
    };
    CredentialSources {
        token: None,
        token_file: file("token"),
        tls_ca: Some(authority.ca_file()),
        tls_cert: file("pem"),
        tls_key: file("key"),
        tls_server_name: None,
    }
}
