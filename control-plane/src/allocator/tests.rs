use fleetcap_proto::{internal::LimitRecord, v1::ToAgent};
use proptest::prelude::*;

use super::*;
use crate::ledger::Ledger;

/// An allocator whose orders are carried out at once, by pods with a fixed number of calls running.
struct Fleet {
    allocator: Allocator,
    ledger: Ledger,
    now: Moment,
    busy: Vec<u32>,
}

fn account(pod: usize) -> Account {
    Account::new(pod as u64, 0)
}

fn capped(max_concurrent: u32) -> LimitRecord {
    LimitRecord { max_concurrent, ..Default::default() }
}

impl Fleet {
    fn new(cap: u32, pods: usize) -> Self {
        let mut fleet = Self {
            allocator: Allocator::default(),
            ledger: Ledger::default(),
            now: Moment::ZERO,
            busy: vec![0; pods],
        };
        fleet.ledger.configure(&capped(cap), true);
        for pod in 0..pods {
            fleet.ledger.inherit(account(pod), SlotName::default(), 0);
            fleet.ledger.attach(account(pod), 0).unwrap();
            fleet.allocator.join(fleet.now, account(pod), SlotName::default(), 0);
        }
        fleet
    }

    fn counts(&self) -> Vec<u32> {
        (0..self.busy.len()).map(|pod| self.ledger.count(account(pod))).collect()
    }

    fn give_back(&mut self, pod: usize, most: u32, answers_recall: bool) {
        let permits = most.min(self.ledger.count(account(pod)).saturating_sub(self.busy[pod]));
        self.ledger.take_back(account(pod), permits).unwrap();
        let returned = Return { permits, in_flight: self.busy[pod], answers_recall, ..Default::default() };
        self.allocator.handle_return(self.now, account(pod), &returned);
    }

    fn borrow(&mut self, pod: usize, permits: u32, queued: bool) {
        let mut orders = Vec::new();
        let borrow = Borrow { permits, queued, ..Default::default() };
        self.allocator.handle_borrow(
            self.now,
            account(pod),
            &borrow,
            &mut Desk::new(&mut self.ledger, &mut orders),
        );
        self.settle(orders);
    }

    /// Panics unless the allocator falls quiet, which it must do without time passing.
    fn settle(&mut self, mut orders: Vec<Order>) {
        for _ in 0..1_000 {
            self.allocator.act(self.now, &mut Desk::new(&mut self.ledger, &mut orders));
            if orders.is_empty() {
                return assert!(self.allocator.next_timeout() > self.now);
            }
            for order in orders.drain(..) {
                match order {
                    Order::ProposeCeiling(account, ceiling) => {
                        self.ledger.apply_ceiling(account, ceiling);
                        self.allocator.handle_ceiling_applied(account);
                    }
                    Order::Tell(to, ToAgent::Recall(recall)) => {
                        self.give_back(to.lease.0 as usize, recall.permits, true);
                    }
                    Order::Grant(..) | Order::Tell(..) => {}
                }
            }
        }
        panic!("the allocator never falls quiet");
    }

    fn pass(&mut self, millis: u64) {
        let until = self.now + Duration::from_millis(millis);
        while self.now < until {
            self.now = self.allocator.next_timeout().clamp(self.now, until);
            self.settle(Vec::new());
        }
    }
}

#[test]
fn an_idle_fleet_is_split_evenly() {
    let mut fleet = Fleet::new(50, 3);
    fleet.pass(200);
    assert_eq!(fleet.counts(), [17, 17, 16]);
}

#[test]
fn a_borrow_gathers_idle_permits_from_everyone() {
    let mut fleet = Fleet::new(50, 10);
    fleet.pass(200);
    fleet.busy[3] = 50;
    fleet.borrow(3, 45, false);
    assert_eq!(fleet.counts()[3], 50);
}

#[derive(Clone, Debug)]
enum Step {
    Borrow(u32, bool),
    Return(u32),
    Work(u32),
    Report(f32),
    Rejoin,
    SetCap(u32),
    Pass(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (0..40u32, any::<bool>()).prop_map(|(permits, queued)| Step::Borrow(permits, queued)),
        (0..10u32).prop_map(Step::Return),
        (0..20u32).prop_map(Step::Work),
        (0.0..60.0f32).prop_map(Step::Report),
        Just(Step::Rejoin),
        (0..40u32).prop_map(Step::SetCap),
        (1..700u64).prop_map(Step::Pass),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn after_any_history_a_lone_busy_pod_gets_every_permit(
        steps in prop::collection::vec((0..5usize, step()), 0..80),
    ) {
        let mut fleet = Fleet::new(20, 5);
        for (pod, step) in steps {
            let held = fleet.ledger.count(account(pod));
            match step {
                Step::Borrow(permits, queued) => fleet.borrow(pod, permits, queued),
                Step::Return(permits) => fleet.give_back(pod, permits, false),
                Step::Work(calls) => fleet.busy[pod] = calls.min(held),
                Step::Report(demand) => {
                    let report = Report { demand, ..Default::default() };
                    fleet.allocator.handle_report(fleet.now, account(pod), &report);
                }
                Step::Rejoin => fleet.allocator.join(fleet.now, account(pod), SlotName::default(), held),
                Step::SetCap(cap) => {
                    fleet.ledger.configure(&capped(cap), false);
                    fleet.allocator.handle_cap_changed();
                }
                Step::Pass(millis) => fleet.pass(millis),
            }
            fleet.settle(Vec::new());
        }

        fleet.ledger.configure(&capped(20), false);
        fleet.busy = vec![20, 0, 0, 0, 0];
        for pod in 0..5 {
            let owed = fleet.allocator.roster.get(account(pod)).unwrap().owed;
            fleet.give_back(pod, owed, false);
            fleet.allocator.handle_report(fleet.now, account(pod), &Report::default());
        }
        fleet.pass(5_000);
        fleet.borrow(0, 20, true);
        prop_assert_eq!(fleet.counts(), [20, 0, 0, 0, 0]);
    }
}
