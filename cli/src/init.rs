//! `fleetcap init`.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    net::{Ipv6Addr, SocketAddr},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, ensure};
use fleetcap_control_plane::founding::Peer;
use rustls::pki_types::ServerName;

use crate::{
    pki::{self, Authority},
    serve::parse_peer,
};

const CALLERS: [(&str, &str); 4] =
    [("nodes", "peer"), ("admin", "admin"), ("viewer", "viewer"), ("agent", "agent")];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fleetcap init secrets
  fleetcap init secrets --peer 1=10.0.0.1:7400 --peer 2=10.0.0.2:7400 --peer 3=10.0.0.3:7400 --name fleetcap.example.com")]
pub struct Args {
    /// Where to write the files. It must be missing or empty
    dir: PathBuf,
    /// A node of the cluster. Give 1, 3 or 5
    #[arg(long, value_name = "NAME=HOST:PORT", value_delimiter = ',', value_parser = parse_peer)]
    #[arg(default_value = "1=127.0.0.1:7400,2=127.0.0.1:7410,3=127.0.0.1:7420")]
    peer: Vec<Peer>,
    /// Another host name or IP address by which clients reach the nodes, such as a load balancer's
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    name: Vec<String>,
    /// Only replace node.pem and node.key, with the CA that is in the directory. The certificate keeps its names
    #[arg(long)]
    renew: bool,
}

pub fn run(Args { dir, peer: peers, name: mut names, renew }: Args) -> anyhow::Result<()> {
    check(&peers)?;
    names.extend(peers.iter().map(|peer| peer.address.host().into()));
    for name in &names {
        let is_valid = ServerName::try_from(name.trim_start_matches("*.")).is_ok();
        ensure!(is_valid, "{name:?} is not a host's name or IP address; give one with no port");
    }
    let next_steps = if renew { renew_certificate(&dir, names)? } else { create(&dir, &peers, names)? };
    Ok(io::stdout().write_all(next_steps.as_bytes())?)
}

fn create(dir: &Path, peers: &[Peer], names: Vec<String>) -> anyhow::Result<String> {
    let is_empty = fs::read_dir(dir).map_or(true, |mut entries| entries.next().is_none());
    ensure!(is_empty, "{dir:?} is not empty, and was left as it is; choose another, or pass --renew");
    let (authority, script) = (Authority::new()?, commands(dir, peers)?);
    let mut files = node_files(&authority, names)?;
    files.extend([("ca.key".into(), authority.key()), ("ca.pem".into(), authority.root(SystemTime::now())?)]);
    files.extend(pki::callers(&CALLERS)?);
    write_privately(dir, files)?;
    Ok(script)
}

fn renew_certificate(dir: &Path, mut names: Vec<String>) -> anyhow::Result<String> {
    let key_file = dir.join("ca.key");
    let authority = fs::read_to_string(&key_file)
        .map_err(Into::into)
        .and_then(|key| Authority::from_key(&key))
        .with_context(|| format!("cannot use {key_file:?}"))?;
    let old = fs::read(dir.join("node.pem")).ok().and_then(|pem| pki::names_in(&pem));
    names.extend(old.with_context(|| format!("{dir:?} has no node.pem to take the names from"))?);
    write_privately(dir, node_files(&authority, names)?)?;
    Ok("renewed node.pem and node.key for a year; copy them to every node, which needs no restart\n".into())
}

fn node_files(authority: &Authority, names: Vec<String>) -> anyhow::Result<Vec<(String, String)>> {
    let node = authority.issue(names, SystemTime::now())?;
    Ok(vec![("node.key".into(), node.key), ("node.pem".into(), node.certificate)])
}

fn check(peers: &[Peer]) -> anyhow::Result<()> {
    ensure!([1, 3, 5].contains(&peers.len()), "--peer names {} nodes; name 1, 3 or 5", peers.len());
    for (place, peer) in peers.iter().enumerate() {
        let Peer { node_id, address } = peer;
        ensure!((1..u16::MAX).contains(&address.port()), "--peer: {address} leaves no next port for HTTP");
        for Peer { node_id: other_id, address: other } in &peers[..place] {
            ensure!(other_id != node_id, "--peer names node {node_id:?} twice");
            let is_apart = other.host() != address.host() || other.port().abs_diff(address.port()) > 1;
            ensure!(
                is_apart,
                "--peer: {other} and {address} clash, since each node also takes the next port, for HTTP"
            );
        }
    }
    Ok(())
}

/// Each appears whole, and only its owner can read it.
fn write_privately(dir: &Path, files: Vec<(String, String)>) -> anyhow::Result<()> {
    let write = |(name, contents): (String, String)| {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents.as_bytes())?;
        file.persist(dir.join(name)).map_err(|failure| failure.error)?.sync_all()
    };
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.and_then(|()| files.into_iter().try_for_each(write))
        .with_context(|| format!("cannot write to {dir:?}"))
}

/// A shell script.
fn commands(dir: &Path, peers: &[Peer]) -> anyhow::Result<String> {
    let quoted = |text: &str| anyhow::Ok(shlex::try_quote(text)?.into_owned());
    let path =
        |path: &Path| quoted(std::path::absolute(path)?.to_str().context("a directory's name is not UTF-8")?);
    let file = |name| path(&dir.join(name));
    let list = |show: fn(&Peer) -> String| quoted(&peers.iter().map(show).collect::<Vec<_>>().join(","));
    let (ca, all) = (file("ca.pem")?, list(|peer| format!("{}={}", peer.node_id, peer.address))?);
    let (cert, key, callers) = (file("node.pem")?, file("node.key")?, file("callers.yaml")?);
    let mut script = String::from(
        "# Wrote a CA, the nodes' certificate, which lasts for a year, callers.yaml, and a token for each role.\n\
         # For nodes on other machines, copy all but ca.key to the same path there. Only --renew needs that key.\n",
    );
    for Peer { node_id, address } in peers {
        // Its address may be a NAT's, which the machine does not have.
        let ip = address.loopback().unwrap_or(Ipv6Addr::UNSPECIFIED.into());
        let listen = |step| quoted(&SocketAddr::new(ip, address.port() + step).to_string());
        let (grpc, http, data) = (listen(0)?, listen(1)?, path(format!("data-{node_id}").as_ref())?);
        script += &format!(
            "\n# On {}:\nfleetcap serve --node-id {node_id} --listen {grpc} --http-listen {http} --data-dir {data} \\\n    \
             --peer {all} \\\n    --tls-cert {cert} --tls-key {key} \\\n    --tls-ca {ca} --auth-file {callers} &\n",
            address.host()
        );
    }
    let (servers, token, first) =
        (list(|peer| peer.address.to_string())?, file("admin.token")?, &peers[0].address);
    let host = first.as_str().rsplit_once(':').map_or("", |(host, _)| host);
    Ok(format!(
        "{script}\n# Give pods ca.pem and agent.token. The dashboard is at https://{host}:{}, and its password is in viewer.token.\n\
         export FLEETCAP_SERVER={servers}\nexport FLEETCAP_TLS_CA={ca} FLEETCAP_TOKEN_FILE={token}\nfleetcap cluster status\n",
        first.port() + 1
    ))
}
