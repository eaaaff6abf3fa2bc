//! Takes a request through one route's bulkhead.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use fleetcap_sdk::{
    Bulkhead, Permit,
    layer::{
        HttpBody, HttpLayer,
        internal::{cost_in, is_grpc},
    },
};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, header::CONTENT_TYPE, request::Parts,
};
use tower::{Layer, Service, service_fn};

use crate::{
    callers,
    config::{self, Config, Target},
    headers::prepare_request,
    permits::{self, Holders},
    replies::{self, AnyBody, Problem, Reply},
    timeouts::TimeoutWarning,
    tunnel::Tunnel,
    upstream::{Failed, Forwarder, Head, Whole},
};

pub struct Route {
    pub bulkhead: Bulkhead,
    layer: HttpLayer,
    class_header: Option<HeaderName>,
    key_header: Option<HeaderName>,
    /// `None` for the permit API.
    forwarder: Option<Arc<Forwarder>>,
    holders: Arc<Holders>,
    timeout: Option<Duration>,
    timeout_warning: Arc<TimeoutWarning>,
    cancel_linger: Duration,
}

impl Route {
    pub fn new(route: &config::Route, config: &Config) -> anyhow::Result<Self> {
        let bulkhead = config
            .client
            .bulkhead(&route.limit)
            .with_class(&route.class)
            .with_queue(route.queue_limit, route.max_wait);
        let bulkhead = route.borrow_wait.into_iter().fold(bulkhead, Bulkhead::with_borrow_wait);
        let bulkhead = match route.timeout {
            Some(timeout) => bulkhead.with_timeout(timeout),
            None => bulkhead.without_timeout(),
        };
        let mut layer = HttpLayer::new(bulkhead.clone()).full_status(route.full_status);
        layer = route.pushback_statuses.clone().into_iter().fold(layer, HttpLayer::pushback_statuses);
        if let Some(at_most) = route.finish_abandoned {
            layer = layer.finish_abandoned(at_most);
        }
        let (class_header, key_header) = (route.class_header.clone(), route.key_header.clone());
        if class_header.is_some() || key_header.is_some() {
            layer = layer.select(move |head, bulkhead| select(head, &class_header, &key_header, bulkhead));
        }
        let own_header = matches!(route.target, Target::Permits).then_some(permits::COST);
        layer =
            route.cost_header.clone().or(own_header.clone()).into_iter().fold(layer, HttpLayer::cost_header);
        layer = route.settle_header.clone().or(own_header).into_iter().fold(layer, HttpLayer::settle_header);
        let forwarder = match &route.target {
            Target::Upstream(upstream) => Some(Forwarder::new(upstream, route)?),
            Target::Permits => None,
        };
        Ok(Self {
            bulkhead,
            layer,
            class_header: route.class_header.clone(),
            key_header: route.key_header.clone(),
            forwarder,
            holders: Arc::default(),
            timeout: route.timeout,
            timeout_warning: TimeoutWarning::new(route),
            cancel_linger: config.cancel_linger,
        })
    }

    pub fn check(&self, head: &Parts) -> Result<(), Problem> {
        let headers = [(&self.class_header, replies::BAD_CLASS), (&self.key_header, replies::BAD_KEY)];
        let is_ambiguous =
            |name: &Option<_>| name.as_ref().is_some_and(|name| only_value(&head.headers, name).is_none());
        headers.into_iter().find(|(name, _)| is_ambiguous(name)).map_or(Ok(()), |(_, problem)| Err(problem))
    }

    /// `host` and `target` are the upstream's.
    pub async fn forward(&self, request: Box<callers::Request>, host: HeaderValue, target: Bytes) -> Reply {
        let Some(forwarder) = self.forwarder.clone() else { return replies::NO_ROUTE.respond(false) };
        let grpc = is_grpc(&request.head.headers);
        let has_own_deadline = grpc && request.head.headers.contains_key("grpc-timeout");
        let call = self.call(forwarder, request, host, target);
        let mut response = match call.await {
            Ok(response) => response,
            Err(Failed) => return replies::FAILED.respond(grpc),
        };
        if let Some(Whole(body)) = response.extensions_mut().remove() {
            return response.map(|_| replies::full(body));
        }
        if let Some(permit) = response.extensions_mut().remove::<Arc<Permit>>()
            && let Some(upstream) = response.extensions_mut().remove()
        {
            let tunnel =
                Tunnel { upstream, permit, idle_timeout: self.timeout, cancel_linger: self.cancel_linger };
            response.extensions_mut().insert(tunnel);
        }
        match has_own_deadline {
            true => response.map(AnyBody::new),
            false => self.timeout_warning.watch(response),
        }
    }

    #[allow(clippy::boxed_local, reason = "unboxed by the caller, it would take room in that one's future")]
    fn call(
        &self,
        forwarder: Arc<Forwarder>,
        request: Box<callers::Request>,
        host: HeaderValue,
        target: Bytes,
    ) -> impl Future<Output = Result<Response<HttpBody<AnyBody>>, Failed>> + use<> {
        let callers::Request { head, spelling, body, .. } = *request;
        let outbound = Box::new(Head {
            method: head.method.clone(),
            host,
            target,
            headers: HeaderMap::new(),
            spelling,
            notice: None,
        });
        // The layer reads the caller's own headers, and may shorten `grpc-timeout`.
        let send = service_fn(move |request: Request<(Box<Head>, _)>| {
            let (mut head, (mut outbound, body)) = request.into_parts();
            prepare_request(&mut head);
            (outbound.headers, outbound.notice) = (head.headers, head.extensions.remove());
            forwarder.clone().forward(outbound, body)
        });
        // Neither service is ever unready.
        self.layer.layer(send).call(Request::from_parts(head, (outbound, body)))
    }

    /// `rest` is what follows the route's prefix.
    pub async fn serve_permit(&self, request: Box<callers::Request>, prefix: &str, rest: &[u8]) -> Reply {
        let callers::Request { mut head, body, .. } = *request;
        drop(body);
        match head.method {
            Method::POST => {
                head.headers.remove(CONTENT_TYPE);
                let is_offered = match only_value(&head.headers, &permits::NOTIFY) {
                    Some("") => false,
                    Some(word) if word.eq_ignore_ascii_case("wanted") => true,
                    _ => return replies::BAD_NOTIFY.respond(false),
                };
                let bulkhead = select(&head, &self.class_header, &self.key_header, self.bulkhead.clone());
                let (holders, prefix) = (self.holders.clone(), prefix.to_owned());
                let grant = service_fn(move |_| {
                    std::future::ready(Ok::<_, Infallible>(holders.grant(
                        &prefix,
                        bulkhead.clone(),
                        is_offered,
                    )))
                });
                let Ok(response) = self.layer.layer(grant).call(Request::from_parts(head, ())).await;
                response.map(permits::with_last_line)
            }
            Method::DELETE => {
                let word = only_value(&head.headers, &permits::OUTCOME);
                match (
                    word.and_then(|word| permits::outcome(word, &head.headers)),
                    cost_in(&head.headers, &permits::COST),
                ) {
                    (Some(outcome), Ok(cost)) => self.holders.release(rest, outcome, cost).await,
                    (None, _) => replies::BAD_OUTCOME.respond(false),
                    (_, Err(_)) => replies::BAD_COST.respond(false),
                }
            }
            _ => replies::POST_ONLY.respond(is_grpc(&head.headers)),
        }
    }
}

fn select(
    head: &Parts,
    class_header: &Option<HeaderName>,
    key_header: &Option<HeaderName>,
    bulkhead: Bulkhead,
) -> Bulkhead {
    let given = |name: &Option<_>| only_value(&head.headers, name.as_ref()?).filter(|it| !it.is_empty());
    let bulkhead = given(class_header).into_iter().fold(bulkhead, Bulkhead::with_class);
    given(key_header).into_iter().fold(bulkhead, Bulkhead::with_key)
}

/// Empty if the header is missing. `None` if it is ambiguous, since the upstream might read another than we do.
fn only_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (None, _) => Some(""),
        (Some(only), None) => std::str::from_utf8(only.as_bytes()).ok(),
        _ => None,
    }
}
