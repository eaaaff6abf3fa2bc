//! The proxy and the local permit API, built on the SDK's HTTP layer. Internal to fleetcap.
#![doc(hidden)]

mod admin;
mod callers;
mod config;
mod headers;
mod http1;
mod links;
mod permits;
mod replies;
mod route;
mod router;
mod routing;
mod server;
mod socket;
mod starting;
mod throttle;
mod timeouts;
mod tunnel;
mod upstream;
mod urls;

pub use config::{Config, HttpVersion, Proxy, Route, Target, Upstream};
pub use server::serve;
