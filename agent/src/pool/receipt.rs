//! Lets a call settle its cost on its rates, also after it has ended.

use std::sync::Arc;

use fleetcap_proto::Moment;

use super::Pool;

/// It holds no permit.
pub struct Receipt(pub(super) Vec<Spend>);

/// What a call has spent of one rate that counts cost.
pub(super) struct Spend {
    pub pool: Arc<Pool>,
    /// Which of the pool's leases its permits are from.
    pub lease: u32,
    pub at: Moment,
    pub estimate: u32,
}

impl Receipt {
    pub fn settle(self, now: Moment, actual: u32) {
        self.0.into_iter().for_each(|spend| spend.settle(now, actual));
    }
}

impl Spend {
    pub fn settle(self, now: Moment, actual: u32) {
        let Self { pool, lease, at, estimate } = self;
        pool.costs.note_settled(estimate, actual);
        if actual < estimate {
            pool.refund(lease, at, estimate - actual);
        } else if actual > estimate {
            pool.charge(now, actual - estimate);
        }
    }
}
