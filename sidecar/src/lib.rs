//! The proxy and the local permit API, built on the SDK's HTTP layer. Internal to fleetcap.
#![doc(hidden)]

mod admin;
mod config;
mod connections;
mod headers;
mod permits;
mod replies;
mod route;
mod server;
mod tunnel;
mod upstream;

pub use config::{Config, Route, Target, Upstream};
pub use server::serve;
