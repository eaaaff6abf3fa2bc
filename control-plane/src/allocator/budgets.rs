//! Divides a limit among its classes, and each class's part among its keys.

use std::sync::Arc;

use fleetcap_proto::{Account, SlotName};

use super::{
    Allocator, Desk,
    shares::{Bid, split},
};

/// A key's load varies by about its square root. It is given headroom for this many times that, and no more.
const KEY_HEADROOM: f64 = 4.0;
/// Likewise, for the part of a reservation that is not lent while its class is busy.
const RESERVATION_HEADROOM: f64 = 2.0;

pub struct Budget<T> {
    pub name: T,
    pub demand: f64,
    pub permits: f64,
}

pub struct LaneBudget {
    pub budget: Budget<SlotName>,
    /// Its responsive pods, and the demand of each.
    pub accounts: Vec<Account>,
    pub demands: Vec<f64>,
}

impl Allocator {
    pub(super) fn budgets(&self, desk: &mut Desk) -> (Vec<Budget<Arc<str>>>, Vec<LaneBudget>) {
        let classes: Vec<_> = desk.sums().class_names().cloned().collect();
        let lanes: Vec<_> = classes.iter().map(|class| self.bids_of_lanes(class, desk)).collect();
        let mut bids = Vec::new();
        for (class, (_, lanes)) in classes.iter().zip(&lanes) {
            let terms = desk.sums().class_terms(class);
            let demand: f64 = lanes.iter().map(|lane| lane.demand.min(lane.max)).sum();
            let expected =
                ((demand + RESERVATION_HEADROOM * demand.sqrt()).round() as u32).min(terms.reserved);
            desk.expect_use(class, expected);
            let (floor, usable) =
                (f64::from(expected.max(terms.floor)), lanes.iter().map(|lane| lane.max).sum::<f64>());
            let max = usable.max(floor).min(terms.max.into());
            bids.push(Bid {
                demand,
                floor,
                reserved: terms.reserved.into(),
                weight: terms.share.into(),
                max,
            });
        }

        let total = desk.sums().total();
        let held = self.roster.load.holding + self.roster.load.owed;
        let usable = (held + u64::from(total.free())).min(total.cap().into()) as f64;
        let (mut of_classes, mut of_lanes) = (Vec::new(), Vec::new());
        for (((name, bid), permits), (mut lanes, lane_bids)) in
            classes.into_iter().zip(&bids).zip(split(usable, &bids)).zip(lanes)
        {
            lanes
                .iter_mut()
                .zip(split(permits, &lane_bids))
                .for_each(|(lane, part)| lane.budget.permits = part);
            of_lanes.extend(lanes);
            of_classes.push(Budget { name, demand: bid.demand, permits });
        }
        (of_classes, of_lanes)
    }

    fn bids_of_lanes(&self, class: &Arc<str>, desk: &Desk) -> (Vec<LaneBudget>, Vec<Bid>) {
        let lanes = self.roster.tier(class).into_iter().flat_map(|tier| &tier.lanes);
        let bids = lanes.map(|(key, lane)| {
            let pods = lane.members.iter().filter_map(|account| Some((*account, self.roster.get(*account)?)));
            let (accounts, demands): (Vec<_>, Vec<_>) =
                pods.filter(|(_, pod)| !pod.silent).map(|(account, pod)| (account, pod.demand)).unzip();
            let (name, demand) =
                (SlotName { class: class.clone(), key: key.clone() }, demands.iter().sum::<f64>());
            let useful = if name.has_key() {
                demand + KEY_HEADROOM * demand.sqrt() + accounts.len() as f64
            } else {
                f64::MAX
            };
            let max = useful.min(desk.sums().cap_for(&name).into());
            let bid = Bid { demand, floor: 0.0, reserved: 0.0, weight: 1.0, max };
            (LaneBudget { budget: Budget { name, demand, permits: 0.0 }, accounts, demands }, bid)
        });
        bids.unzip()
    }
}
