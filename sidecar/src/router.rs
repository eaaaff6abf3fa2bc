//! Hands each of a listener's requests to its route, and makes the response's URLs lead back here.

use std::net::SocketAddr;

use fleetcap_sdk::layer::internal::is_grpc;
use http::{HeaderValue, Method, header::HOST};

use crate::{
    callers::{Answer, Request},
    links::Rewriter,
    replies::{self, Reply},
    route::Route,
    routing::{Entry, Table},
    throttle::Throttle,
    urls::Origin,
};

pub struct Router {
    table: Table,
    /// In the table's order.
    routes: Vec<Route>,
    secure: bool,
    tunnel_warning: Throttle,
}

impl Router {
    /// `secure` says whether the listener serves TLS.
    pub fn new(routes: Vec<(Entry, Route)>, secure: bool) -> Self {
        let (entries, routes) = routes.into_iter().unzip();
        Self { table: Table::new(entries), routes, secure, tunnel_warning: Throttle::default() }
    }

    fn named_origin(&self, host: Option<&HeaderValue>) -> Option<Origin> {
        let (origin, rest) = Origin::split_after_scheme(self.secure, host?.as_bytes())?;
        rest.is_empty().then_some(origin)
    }
}

impl Answer for Router {
    async fn answer(&self, request: Box<Request>, local: SocketAddr) -> Reply {
        let head = &request.head;
        if head.method == Method::CONNECT {
            if self.tunnel_warning.allows() {
                tracing::warn!(
                    "a caller asked for a CONNECT tunnel; have it ask for http://, and the route adds TLS"
                );
            }
            return replies::no_tunnels();
        }
        let checked = self
            .table
            .find(&request.target, local)
            .and_then(|found| self.routes[found.route].check(head).map(|()| found));
        let found = match checked {
            Ok(found) => found,
            Err(problem) => return problem.respond(is_grpc(&head.headers)),
        };
        let (entry, route) = (&self.table.entries[found.route], &self.routes[found.route]);
        let Some(remote) = &entry.remote else {
            return Box::pin(route.serve_permit(request, &entry.prefix, &found.target)).await;
        };

        let named_host = head.headers.get(HOST).cloned();
        // A caller that names the upstream itself may have signed that name.
        let asked_host = found.proxied.as_ref().and_then(|asked| asked.authority.as_str().try_into().ok());
        let host = asked_host.unwrap_or_else(|| remote.host.clone());
        let mut reply = route.forward(request, host, found.target.clone()).await;
        if remote.rewrites_urls {
            let own_origin = || {
                // A caller may set `Host` to the upstream's name, and then that name does not lead here.
                let named = self
                    .named_origin(named_host.as_ref())
                    .filter(|named| !named.has_host_of(&remote.origin) || named.port() == local.port());
                let host = named.map_or(local.to_string(), |named| named.authority.to_string());
                format!("{}://{host}", if self.secure { "https" } else { "http" })
            };
            let rewriter = Rewriter {
                table: &self.table,
                call: &found,
                upstream: &remote.origin,
                own_origin: &own_origin,
            };
            rewriter.rewrite(reply.headers_mut());
        }
        reply
    }
}
