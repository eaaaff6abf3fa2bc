//! An HTTP vendor that counts for itself, and a client for it.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Path, State},
    routing::any,
};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::eventually;

/// Serves on loopback until it is dropped.
pub struct WebServer {
    pub address: SocketAddr,
    _serving: JoinSet<()>,
}

impl WebServer {
    pub async fn start(routes: Router) -> Self {
        Self::start_at("127.0.0.1:0", routes).await
    }

    pub async fn start_at(address: &str, routes: Router) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (address, mut serving) = (listener.local_addr().unwrap(), JoinSet::new());
        let listener = axum::serve::ListenerExt::tap_io(listener, |socket| drop(socket.set_nodelay(true)));
        serving.spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { address, _serving: serving }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

/// A call lasts until its response has ended, or its caller has hung up.
#[derive(Clone, Default)]
pub struct WebVendor {
    counts: Arc<Mutex<WebCounts>>,
    open: watch::Sender<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WebCounts {
    pub in_flight: u32,
    pub peak: u32,
    pub completed: u32,
    pub cancelled: u32,
}

struct Counted(WebVendor, bool);

impl Counted {
    fn new(vendor: WebVendor) -> Self {
        let mut counts = vendor.counts.lock().unwrap();
        counts.in_flight += 1;
        counts.peak = counts.peak.max(counts.in_flight);
        drop(counts);
        Self(vendor, false)
    }

    async fn finish_when_open(mut self) {
        self.0.open.subscribe().wait_for(|open| *open).await.unwrap();
        self.1 = true;
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock().unwrap();
        counts.in_flight -= 1;
        *(if self.1 { &mut counts.completed } else { &mut counts.cancelled }) += 1;
    }
}

impl WebVendor {
    /// `/ms/N` answers after so long. `/held` answers, and `/stream` ends its body, once the vendor is opened.
    /// `/endless` sends as fast as it is read.
    pub fn routes(&self) -> Router {
        let timed = async |State(vendor), Path(millis)| {
            let mut call = Counted::new(vendor);
            sleep(Duration::from_millis(millis)).await;
            call.1 = true;
            "done"
        };
        // hyper notices that a caller has gone in the middle of an upload only if the upload is read.
        let held = async |State(vendor), upload: Body| {
            let call = Counted::new(vendor);
            if upload.collect().await.is_ok() {
                call.finish_when_open().await;
            }
            "done"
        };
        let stream = async |State(vendor)| {
            let ((chunks, body), call) = (mpsc::channel::<Result<_, Infallible>>(2), Counted::new(vendor));
            tokio::spawn(async move {
                let _ = chunks.send(Ok("first ")).await;
                tokio::select! {
                    () = call.finish_when_open() => drop(chunks.send(Ok("last")).await),
                    () = chunks.closed() => {}
                }
            });
            Body::from_stream(ReceiverStream::new(body))
        };
        let endless = async |State(vendor)| {
            let (call, chunk) = (Counted::new(vendor), Bytes::from(vec![0; 16 * 1024]));
            Body::from_stream(
                tokio_stream::iter(0u64..).map(move |_| Ok::<_, Infallible>((&call, chunk.clone()).1)),
            )
        };
        let routes = Router::new().route("/ms/{millis}", any(timed)).route("/held", any(held));
        routes.route("/stream", any(stream)).route("/endless", any(endless)).with_state(self.clone())
    }

    pub fn counts(&self) -> WebCounts {
        *self.counts.lock().unwrap()
    }

    pub fn set_open(&self, open: bool) {
        self.open.send_replace(open);
    }

    pub async fn sees(&self, calls: u32) {
        eventually(&format!("the vendor to see {calls} calls"), || self.counts().in_flight == calls).await;
    }
}

pub type WebClient = Client<HttpConnector, Body>;

pub fn web_client() -> WebClient {
    Client::builder(TokioExecutor::new()).build_http()
}

pub fn get(url: &str) -> http::Request<Body> {
    http::Request::get(url).body(Body::empty()).unwrap()
}

/// `None` if it is cut short.
pub async fn read_body(body: impl http_body::Body) -> Option<String> {
    Some(String::from_utf8_lossy(&body.collect().await.ok()?.to_bytes()).into_owned())
}

pub fn header<'a, B>(response: &'a http::Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}
