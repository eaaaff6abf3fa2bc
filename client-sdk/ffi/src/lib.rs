//! fleetcap's C ABI. `include/fleetcap.h` is generated from this crate, and is all of it that is public.
#![doc(hidden)]

mod arguments;
mod clients;
mod objects;
mod permits;
mod properties;
mod status;
mod table;
mod waits;

pub use arguments::Pair;
pub use clients::*;
pub use objects::{Handle, fleetcap_free};
pub use permits::*;
pub use properties::*;
pub use status::*;
pub use waits::*;

/// It rises when a function, a setting or a property is added. None is ever removed or changed.
pub const FLEETCAP_ABI_VERSION: u32 = 2;

/// The library's `FLEETCAP_ABI_VERSION`. A program needs one that is no lower than its header's.
#[unsafe(no_mangle)]
pub extern "C" fn fleetcap_abi_version() -> u32 {
    FLEETCAP_ABI_VERSION
}
