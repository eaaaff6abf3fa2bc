//! Makes a connection to an upstream: TCP, the site's proxy if there is one, and TLS.

use std::{future::ready, io, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use http::{
    HeaderValue, Method, Uri,
    header::{HOST, PROXY_AUTHORIZATION},
    uri::{Authority, Scheme},
};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{io::AsyncReadExt, time::timeout};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::{
    directory::{Directory, Listing},
    tls,
};
use crate::{
    config::{Proxy, Upstream},
    http1::{MAX_HEAD_BYTES, ResponseHead, Spelling, Writer},
    socket::{Socket, Transport},
    urls::Origin,
};

/// TCP's own probes find a peer that has vanished during a long call, and keep a NAT from forgetting it.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(5);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_PROBES: u32 = 5;
/// A server that reloads closes connections that are still in their handshakes. Its successor takes the next one.
const MAX_ATTEMPTS: u32 = 3;

pub struct Dialer {
    pub timeout: Duration,
    tcp: HttpConnector,
    upstream: Peer,
    proxy: Option<(Peer, Option<HeaderValue>)>,
    directory: Arc<Directory>,
}

/// The protocols that a connection may speak.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    Http1,
    /// HTTP/1.1 that may switch to another protocol.
    Upgrade,
    Http2,
    Both,
}

pub struct Dialed {
    pub socket: Socket,
    pub is_http2: bool,
    pub listing: Listing,
    /// Set if the peer is a proxy that reads each request. Many proxies allow tunnels only for TLS.
    pub relay: Option<Relay>,
}

pub struct Relay {
    /// Goes before each request's path.
    pub origin: String,
    pub authorization: Option<HeaderValue>,
}

struct Peer {
    url: Uri,
    authority: Authority,
    tls: Option<(ServerName<'static>, ClientConfig)>,
}

impl Dialer {
    pub fn new(upstream: &Upstream, timeout: Duration) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // It is shared out between the name's addresses.
        tcp.set_connect_timeout(Some(timeout));
        tcp.set_keepalive(Some(KEEPALIVE_AFTER));
        tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
        tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
        let proxy = upstream.proxy.as_ref().map(|Proxy { url, authorization }| {
            anyhow::Ok((Peer::new(url, || tls::for_proxy(upstream))?, authorization.clone()))
        });
        let proxy = proxy.transpose().context("proxy")?;
        let upstream = Peer::new(&upstream.url, || tls::for_upstream(upstream))?;
        let directory =
            Directory::start(bare_host(&proxy.as_ref().map_or(&upstream, |(proxy, _)| proxy).authority));
        Ok(Self { timeout, tcp, upstream, proxy, directory })
    }

    pub fn authority(&self) -> &Authority {
        &self.upstream.authority
    }

    pub fn uses_tls(&self) -> bool {
        self.upstream.tls.is_some()
    }

    pub async fn dial(&self, offer: Offer) -> anyhow::Result<Dialed> {
        self.dial_and_start(offer, |dialed| ready(Ok(dialed))).await
    }

    /// `start` is HTTP/2's handshake. It shares the timeout, and is tried again with the rest.
    pub async fn dial_and_start<T, F: Future<Output = anyhow::Result<T>>>(
        &self,
        offer: Offer,
        start: impl Fn(Dialed) -> F,
    ) -> anyhow::Result<T> {
        let mut stage = "";
        let attempts = async {
            let mut attempts_left = MAX_ATTEMPTS;
            loop {
                attempts_left -= 1;
                let attempt = async {
                    let dialed = self.connect(offer, &mut stage).await?;
                    stage = "starting HTTP/2";
                    start(dialed).await
                };
                match attempt.await {
                    Err(error) if attempts_left > 0 && was_cut_off(&error) => {}
                    outcome => return outcome,
                }
            }
        };
        let outcome = timeout(self.timeout, attempts).await;
        outcome.with_context(|| format!("no answer in {:?}", self.timeout)).flatten().context(stage)
    }

    async fn connect(&self, offer: Offer, stage: &mut &'static str) -> anyhow::Result<Dialed> {
        let first = self.proxy.as_ref().map_or(&self.upstream, |(proxy, _)| proxy);
        *stage = if self.proxy.is_some() { "connecting through the proxy" } else { "connecting" };
        let tcp = self.tcp.clone().oneshot(first.url.clone()).await?.into_inner();
        let listing = self.directory.list(tcp.peer_addr()?.ip());
        let (mut transport, mut relay): (Box<dyn Transport>, _) = (Box::new(tcp), None);
        if let Some((proxy, authorization)) = &self.proxy {
            (transport, _) = proxy.secure(transport, Offer::Http1).await?;
            if offer == Offer::Http1 && !self.uses_tls() {
                relay = Some(Relay {
                    origin: format!("http://{}", self.authority()),
                    authorization: authorization.clone(),
                });
            } else {
                self.open_tunnel(&mut transport, authorization.as_ref()).await?;
            }
        }
        *stage = "in the TLS handshake";
        let (transport, chose_http2) = self.upstream.secure(transport, offer).await?;
        Ok(Dialed {
            socket: Socket::new(transport),
            is_http2: chose_http2 || offer == Offer::Http2,
            listing,
            relay,
        })
    }

    async fn open_tunnel(
        &self,
        proxy: &mut Box<dyn Transport>,
        authorization: Option<&HeaderValue>,
    ) -> anyhow::Result<()> {
        let target =
            format!("{}:{}", self.authority().host(), Origin::new(self.uses_tls(), self.authority()).port());
        let mut writer = Writer::new(&mut *proxy);
        writer.line(&[b"CONNECT ", target.as_bytes(), b" HTTP/1.1"]);
        writer.header(&HOST, target.as_bytes(), &Spelling::default());
        if let Some(authorization) = authorization {
            writer.header(&PROXY_AUTHORIZATION, authorization.as_bytes(), &Spelling::default());
        }
        writer.line(&[]);
        writer.flush().await?;
        // One byte at a time, since what follows the head is the upstream's.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_HEAD_BYTES {
            head.push(proxy.read_u8().await?);
        }
        let status = ResponseHead::parse(&head.into(), &Method::CONNECT)?.status;
        ensure!(status.is_success(), "the proxy answered {status}");
        Ok(())
    }
}

impl Peer {
    fn new(url: &Uri, tls: impl FnOnce() -> anyhow::Result<ClientConfig>) -> anyhow::Result<Self> {
        let authority = url.authority().context("it has no host")?.clone();
        let tls = match url.scheme() == Some(&Scheme::HTTPS) {
            true => Some((ServerName::try_from(bare_host(&authority).to_owned())?, tls()?)),
            false => None,
        };
        Ok(Self { url: url.clone(), authority, tls })
    }

    /// Adds TLS if this peer uses it, and says whether the peer chose HTTP/2.
    async fn secure(
        &self,
        transport: Box<dyn Transport>,
        offer: Offer,
    ) -> anyhow::Result<(Box<dyn Transport>, bool)> {
        let Some((name, config)) = &self.tls else { return Ok((transport, false)) };
        let mut config = config.clone();
        config.alpn_protocols = match offer {
            Offer::Http1 | Offer::Upgrade => vec![b"http/1.1".into()],
            Offer::Http2 => vec![b"h2".into()],
            Offer::Both => vec![b"h2".into(), b"http/1.1".into()],
        };
        let stream = TlsConnector::from(Arc::new(config)).connect(name.clone(), transport).await?;
        let chose_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), chose_http2))
    }
}

/// Whether the peer accepted the connection, and then closed it with no complaint.
fn was_cut_off(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let from_http2 = error.downcast_ref::<h2::Error>().and_then(h2::Error::get_io);
    from_http2.or_else(|| error.chain().find_map(|cause| cause.downcast_ref())).is_some_and(|cause| {
        matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
    })
}

/// Without the brackets around an IPv6 address.
fn bare_host(authority: &Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}
