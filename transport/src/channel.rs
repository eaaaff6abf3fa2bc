//! A gRPC connection to a node, which shows the caller's credentials.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use fleetcap_proto::version;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::{
    io::AsyncBufReadExt,
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;
use tonic::{
    body::Body,
    codegen::{
        BoxFuture,
        http::{HeaderValue, Request, Response, header::AUTHORIZATION},
    },
    transport::{self, Endpoint, Uri},
};
use tower::{BoxError, Service, service_fn};

use crate::{Address, Credentials, Lookup, Reloading, Token, tls::Socket};

/// A node speaks first, but a proxy may not.
const GREETING_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Channel {
    inner: transport::Channel,
    token: Option<Arc<Reloading<Option<Token>>>>,
    was_answered: Arc<AtomicBool>,
}

impl Credentials {
    /// It connects when first used. `endpoint` says where to, and `address` whose certificate to expect there.
    pub fn channel(&self, endpoint: Endpoint, address: &Address) -> Channel {
        self.channel_by(Lookup::default(), endpoint, address)
    }

    /// The same, with another way to find the endpoint's host.
    pub fn channel_by(&self, lookup: Lookup, mut endpoint: Endpoint, address: &Address) -> Channel {
        if self.uses_tls() {
            endpoint = endpoint.origin(format!("https://{address}").parse().unwrap_or_default());
        }
        let (credentials, host) = (self.clone(), address.host().to_owned());
        let connect = move |target: Uri| {
            let (credentials, lookup, host) = (credentials.clone(), lookup.clone(), host.clone());
            async move {
                let target = target.authority().map_or("", |it| it.as_str()).parse()?;
                let socket = TcpStream::connect(&*lookup.find(target).await?).await?;
                socket.set_nodelay(true)?;
                Ok::<_, BoxError>(TokioIo::new(credentials.secure(socket, host).await?))
            }
        };
        Channel {
            inner: endpoint.connect_with_connector_lazy(service_fn(connect)),
            token: self.token.clone(),
            was_answered: self.was_answered.clone(),
        }
    }

    async fn secure(self, socket: TcpStream, host: String) -> io::Result<Box<dyn Socket>> {
        let Some(tls) = self.tls else { return Ok(Box::new(socket)) };
        let name =
            self.server_name.map_or_else(|| ServerName::try_from(host).map_err(io::Error::other), Ok)?;
        let (config, began) = (tls.get(), Instant::now());
        let has_certificate = config.client_auth_cert_resolver.has_certs();
        let mut stream = TlsConnector::from(config).connect(name, socket).await?;
        // A server refuses a client's certificate a round trip after the handshake, and HTTP/2 would lose the reason.
        if has_certificate && !self.was_answered.swap(false, Relaxed) {
            timeout(began.elapsed() + GREETING_TIMEOUT, stream.fill_buf()).await.ok().transpose()?;
        }
        Ok(Box::new(stream))
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = transport::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.headers_mut().entry(version::HEADER).or_insert_with(|| version::Spoken::OURS.into());
        if let Some(token) = &self.token
            && let Some(token) = &*token.get()
            && let Ok(mut value) = HeaderValue::try_from([b"Bearer ", token.as_bytes()].concat())
        {
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        let (response, was_answered) = (self.inner.call(request), self.was_answered.clone());
        Box::pin(async move { response.await.inspect(|_| was_answered.store(true, Relaxed)) })
    }
}
