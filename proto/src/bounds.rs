//! The size limits that both ends of the wire rely on. `docs/reference.md` lists them for users.

/// The largest `max_concurrent`.
pub const MAX_CONCURRENT: u32 = 1_000_000;
/// The most limits that one agent may use.
pub const MAX_LEASES_PER_AGENT: usize = 1_000;
/// The longest pod name.
pub const MAX_POD_NAME_BYTES: usize = 128;
/// The largest message that a node takes from a client or an agent.
pub const MAX_REQUEST_BYTES: usize = 64 * 1024;
