//! Which members of the cluster the leader cannot reach.

use std::time::Duration;

use fleetcap_proto::Moment;

/// A new leader has heard from nobody yet.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Unreachable {
    /// Empty while all is well.
    pub warning: String,
    names: Vec<String>,
    since: Moment,
}

impl Unreachable {
    /// Says whether the warning has changed.
    pub fn follow(&mut self, now: Moment, names: Vec<String>) -> bool {
        if names != self.names {
            (self.names, self.since) = (names, now);
        }
        let warning = match self.names.as_slice() {
            [] => String::new(),
            _ if now < self.since + SETTLING => return false,
            [name] => format!("Control plane in trouble: the leader cannot reach node {name}"),
            names => {
                format!("Control plane in trouble: the leader cannot reach the nodes {}", names.join(", "))
            }
        };
        std::mem::replace(&mut self.warning, warning) != self.warning
    }
}
