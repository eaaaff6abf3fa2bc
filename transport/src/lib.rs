//! What nodes, agents and the command line dial with: TLS, tokens, DNS, and files that are read again. Internal to
//! fleetcap: the Rust API on offer is `fleetcap-sdk`.
#![doc(hidden)]

mod address;
mod causes;
mod channel;
mod credentials;
mod listening;
mod lookup;
mod reloading;
mod resolver;
pub mod tls;
pub mod tls_faults;

pub use address::{Address, BadAddress};
pub use causes::{causes, describe};
pub use channel::Channel;
pub use credentials::{CredentialSources, Credentials, Token};
pub use listening::listen;
pub use lookup::Lookup;
pub use reloading::Reloading;
pub use resolver::Resolver;
