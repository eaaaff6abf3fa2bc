//! Finds a request's route, and takes it through that route's bulkhead.

use std::{convert::Infallible, sync::Arc, time::Duration};

use fleetcap_sdk::{
    Bulkhead, Permit,
    layer::{HttpBody, HttpLayer},
};
use http::{HeaderMap, HeaderName, Method, Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use tower::{Layer, Service, service_fn};

use crate::{
    config::{self, Config, Target},
    connections::Seat,
    headers,
    permits::{self, Lines},
    replies::{self, AnyBody, Problem},
    tunnel::Tunnel,
    upstream::{Failed, Forwarder, ResponseBody, Whole},
};

pub type Reply = Response<Either<HttpBody<ResponseBody>, AnyBody>>;

/// One listener's routes, longest prefix first.
pub struct Routes(Vec<Route>);

pub struct Route {
    prefix: String,
    key_header: Option<HeaderName>,
    pub bulkhead: Bulkhead,
    layer: HttpLayer,
    /// `None` for the permit API.
    forwarder: Option<Arc<Forwarder>>,
    timeout: Option<Duration>,
    cancel_linger: Duration,
}

impl Routes {
    pub fn new(mut routes: Vec<Route>) -> Self {
        routes.sort_by_key(|route| std::cmp::Reverse(route.prefix.len()));
        Self(routes)
    }

    pub async fn answer(&self, request: Request<Incoming>, seat: Seat) -> Reply {
        match self.choose(&request) {
            Ok(route @ Route { forwarder: Some(forwarder), .. }) => {
                route.proxy(forwarder, request, seat).await
            }
            Ok(route) => route.hold(request).await.map(Either::Right),
            Err(problem) => problem.respond(headers::is_grpc(request.headers())).map(Either::Right),
        }
    }

    fn choose(&self, request: &Request<Incoming>) -> Result<&Route, Problem> {
        if request.method() == Method::CONNECT {
            return Err(replies::NO_TUNNELS);
        }
        let path = request.uri().path();
        let fits = |route: &&Route| {
            path.strip_prefix(&route.prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let route = self.0.iter().find(fits).ok_or(replies::NO_ROUTE)?;
        let confined =
            !self.0[0].prefix.is_empty() || route.forwarder.as_ref().is_some_and(|it| it.has_base_path());
        match () {
            () if confined && climbs(path) => Err(replies::DOT_SEGMENT),
            () if route.forwarder.is_none() && request.method() != Method::POST => Err(replies::POST_ONLY),
            () if route.key_header.as_ref().is_some_and(|name| key_in(request.headers(), name).is_none()) => {
                Err(replies::BAD_KEY)
            }
            () => Ok(route),
        }
    }
}

impl Route {
    pub fn new(route: &config::Route, config: &Config) -> anyhow::Result<Self> {
        let bulkhead = config
            .client
            .bulkhead(&route.limit)
            .with_class(&route.class)
            .with_queue(route.queue_limit, route.max_wait);
        let bulkhead = match route.timeout {
            Some(timeout) => bulkhead.with_timeout(timeout),
            None => bulkhead.without_timeout(),
        };
        let mut layer = HttpLayer::new(bulkhead.clone()).full_status(route.full_status);
        if let Some(at_most) = route.finish_abandoned {
            layer = layer.finish_abandoned(at_most);
        }
        if let Some(name) = route.key_header.clone() {
            layer = layer.select(move |head, bulkhead| {
                bulkhead.with_key(key_in(&head.headers, &name).unwrap_or_default())
            });
        }
        let forwarder = match &route.target {
            Target::Upstream(upstream) => Some(Forwarder::new(upstream, &route.prefix)?),
            Target::Permits => None,
        };
        let (prefix, key_header) = (route.prefix.clone(), route.key_header.clone());
        Ok(Self {
            prefix,
            key_header,
            bulkhead,
            layer,
            forwarder,
            timeout: route.timeout,
            cancel_linger: config.cancel_linger,
        })
    }

    async fn proxy(&self, forwarder: &Arc<Forwarder>, mut request: Request<Incoming>, seat: Seat) -> Reply {
        let (grpc, caller) = (headers::is_grpc(request.headers()), request.extensions_mut().remove());
        let forwarder = forwarder.clone();
        // Neither service is ever unready.
        let call =
            self.layer.layer(service_fn(move |request| forwarder.clone().forward(request))).call(request);
        let mut response = match call.await {
            Ok(response) => response,
            Err(Failed) => return replies::FAILED.respond(grpc).map(Either::Right),
        };
        if let Some((caller, permit)) =
            caller.and_then(|caller| Some((caller, response.extensions_mut().remove::<Arc<Permit>>()?)))
        {
            let (upstream, idle_timeout, cancel_linger) =
                (hyper::upgrade::on(&mut response), self.timeout, self.cancel_linger);
            tokio::spawn(async move {
                Tunnel { caller, upstream, permit, idle_timeout, cancel_linger }.run().await;
                drop(seat);
            });
        }
        match response.extensions_mut().remove() {
            Some(Whole(body)) => {
                response.map(|_| Either::Right(Full::new(body).map_err(Into::into).boxed_unsync()))
            }
            None => response.map(Either::Left),
        }
    }

    async fn hold(&self, request: Request<Incoming>) -> Response<AnyBody> {
        // hyper notices that a caller has gone only once the request's body is out of the way.
        let mut request = request.map(drop);
        request.headers_mut().remove(CONTENT_TYPE);
        let call =
            self.layer.layer(service_fn(async |_| Ok::<_, Infallible>(permits::grant()))).call(request);
        let Ok(response) = call.await;
        response.map(|body| Lines(body).map_err(Into::into).boxed_unsync())
    }
}

/// Empty if the header is missing. `None` if it is ambiguous, since the upstream might read another than we do.
fn key_in<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (None, _) => Some(""),
        (Some(only), None) => std::str::from_utf8(only.as_bytes()).ok(),
        _ => None,
    }
}

/// Whether an upstream could take some segment to mean the parent directory.
fn climbs(path: &str) -> bool {
    if !path.contains("..") && !path.contains('%') {
        return false;
    }
    let decoded = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
    decoded.split(['/', '\\', ';']).any(|segment| segment == "..")
}
