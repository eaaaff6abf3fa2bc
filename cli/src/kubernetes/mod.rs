//! What the nodes and the Helm chart's jobs ask of Kubernetes.

mod api;
mod issuer;
pub mod jobs;
mod registry;
mod release;
mod trust;

pub use api::Api;
pub use issuer::follow_issuer;
pub use registry::PodRegistry;
pub use release::Release;
