//! Restarts nodes on newer and older releases.

use std::time::Duration;

use fleetcap_proto::Version;

use super::{World, secs, trace};

impl World {
    /// Like the real binary, an older release does not start on a newer directory. The node then keeps what it had.
    pub fn install(&mut self, node: usize, version: Version, downtime: Duration) {
        trace!(self, "FAULT node {node} gets a release that supports {version}");
        self.crash(node, downtime);
        if version < self.nodes[node].format {
            return self.note("downgrade refused");
        }
        if std::mem::replace(&mut self.nodes[node].newest_version, version) > version {
            self.note("node downgraded");
        }
    }

    pub(super) fn upgrade_every_node(&mut self) {
        for node in self.running_nodes() {
            if self.nodes[node].newest_version < Version::NEWEST {
                self.install(node, Version::NEWEST, Duration::ZERO);
            }
        }
        self.run_for(secs(1));
    }
}
