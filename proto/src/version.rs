//! The version of the wire protocols: what agents, clients and peers say, and the entries in the log.

/// On every request and response, as `OLDEST-NEWEST`. A caller that sends none, as grpcurl does, is served.
pub const HEADER: &str = "fleetcap-protocol";
pub const SPOKEN: &str = "1-1";
const NEWEST: u32 = 1;
const OLDEST: u32 = 1;

/// Fails unless the other side speaks some version that this one does.
pub fn check(theirs: &str) -> Result<(), String> {
    let range = theirs
        .split_once('-')
        .and_then(|(oldest, newest)| oldest.parse::<u32>().ok().zip(newest.parse::<u32>().ok()));
    match range {
        Some((oldest, newest)) if oldest <= NEWEST && newest >= OLDEST => Ok(()),
        Some((oldest, newest)) => Err(format!(
            "the caller speaks protocols {oldest} to {newest}, and this node {OLDEST} to {NEWEST}; upgrade the older one"
        )),
        None => Err(format!("{HEADER}: use OLDEST-NEWEST, such as {SPOKEN}")),
    }
}
