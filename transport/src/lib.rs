//! What nodes, agents and the command line dial with: TLS, tokens, DNS, and files that are read again. Internal to
//! fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

mod address;
mod causes;
mod credentials;
mod reloading;
mod resolver;
pub mod tls;

pub use address::{Address, BadAddress};
pub use causes::{causes, describe};
pub use credentials::{Channel, CredentialSources, Credentials, Token};
pub use reloading::Reloading;
pub use resolver::Resolver;
