use fleetcap_proto::v1::{self, ToAgent};
use proptest::prelude::*;

use super::*;
use crate::{ledger::Ledger, state::Settings};

/// An allocator whose orders are carried out at once, by pods with a fixed number of calls running.
struct Fleet {
    allocator: Allocator,
    ledger: Ledger,
    now: Moment,
    pods: Vec<Pod>,
}

#[derive(Clone)]
struct Pod {
    dialect: Dialect,
    busy: u32,
    keeps: bool,
    reuse: u32,
    granted: u32,
    refused: u32,
    recalls: u32,
    refusals: u32,
}

fn slot(pod: usize) -> SlotRef {
    SlotRef::new(pod as u64, 0)
}

fn capped(max_concurrent: u32) -> Settings {
    Settings { max_concurrent, ..Default::default() }
}

impl Fleet {
    /// Each pod starts with so many idle permits.
    fn new(cap: u32, held: &[u32]) -> Self {
        let (allocator, ledger) = Default::default();
        let mut fleet = Self { allocator, ledger, now: Moment::ZERO, pods: Vec::new() };
        fleet.ledger.configure(&capped(cap), true);
        for (pod, &held) in held.iter().enumerate() {
            fleet.ledger.inherit(slot(pod), SlotName::default(), held);
            fleet.ledger.attach(slot(pod), held).unwrap();
            let dialect = Dialect::Claims;
            fleet.pods.push(Pod {
                dialect,
                busy: 0,
                keeps: true,
                reuse: held,
                granted: 0,
                refused: 0,
                recalls: 0,
                refusals: 0,
            });
            fleet.join(pod, dialect);
        }
        fleet
    }

    fn join(&mut self, pod: usize, dialect: Dialect) {
        let held = self.ledger.count(slot(pod));
        self.pods[pod] = Pod { dialect, keeps: true, reuse: held, granted: 0, refused: 0, ..self.pods[pod] };
        self.allocator.join(self.now, slot(pod), SlotName::default(), held, dialect);
    }

    fn counts(&self) -> Vec<u32> {
        (0..self.pods.len()).map(|pod| self.ledger.count(slot(pod))).collect()
    }

    fn give_back(&mut self, pod: usize, most: u32, answers_recall: bool) -> u32 {
        let in_flight = self.pods[pod].busy;
        let permits = most.min(self.ledger.count(slot(pod)).saturating_sub(in_flight));
        self.ledger.take_back(slot(pod), permits).unwrap();
        self.pods[pod].reuse = self.pods[pod].reuse.min(self.ledger.count(slot(pod)));
        let returned = Return { permits, in_flight, answers_recall, ..Default::default() };
        self.allocator.handle_return(self.now, slot(pod), &SlotName::default(), &returned);
        permits
    }

    /// Some calls end, and the permits that the pod may not keep go back.
    fn work(&mut self, pod: usize, calls: u32) {
        let held = self.ledger.count(slot(pod));
        let Pod { busy, keeps, reuse, .. } = &mut self.pods[pod];
        *busy = calls.min((*busy).max(*reuse)).min(held);
        let surplus = if *keeps { held.saturating_sub(*reuse) } else { held };
        self.give_back(pod, surplus, false);
    }

    fn borrow(&mut self, pod: usize, [queued, borrowing, tries]: [u32; 3]) {
        let Pod { dialect, granted, refused, .. } = self.pods[pod];
        let claim = v1::Claim { queued, borrowing, tries, granted, refused, ..Default::default() };
        let claim = (dialect == Dialect::Claims).then_some(claim);
        let borrow =
            Borrow { permits: queued + borrowing + tries, queued: queued > 0, claim, ..Default::default() };
        let mut orders = Vec::new();
        let access = &mut LedgerAccess::new(&mut self.ledger, &mut orders);
        self.allocator.handle_borrow(self.now, slot(pod), &borrow, access);
        self.settle(orders);
    }

    /// Panics unless the allocator falls quiet, which it must do without time passing.
    fn settle(&mut self, mut orders: Vec<Order>) {
        for _ in 0..1_000 {
            self.allocator.act(self.now, &mut LedgerAccess::new(&mut self.ledger, &mut orders));
            if orders.is_empty() {
                return assert!(self.allocator.next_timeout() > self.now);
            }
            orders.drain(..).for_each(|order| self.carry_out(order));
        }
        panic!("the allocator never falls quiet");
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::ProposeCeiling(slot, ceiling) => {
                self.ledger.apply_ceiling(slot, ceiling);
                self.allocator.handle_ceiling_applied(self.now, slot);
            }
            Order::Grant(grant, _) => {
                let (index, pod) = (grant.lease_id as usize, &mut self.pods[grant.lease_id as usize]);
                pod.granted += grant.permits;
                pod.keeps = grant.keep_idle.is_none();
                pod.reuse = grant.reuse.unwrap_or(self.ledger.count(slot(index)));
            }
            Order::Tell(to, message) => {
                let (index, pod) = (to.lease.0 as usize, &mut self.pods[to.lease.0 as usize]);
                match message {
                    ToAgent::Recall(recall) if recall.drain => {
                        pod.reuse = pod.reuse.saturating_sub(recall.permits)
                    }
                    ToAgent::Recall(recall) => {
                        pod.recalls += 1;
                        let found = self.give_back(index, recall.permits, true) > 0;
                        self.pods[index].keeps &= found || !recall.last;
                    }
                    ToAgent::Advice(advice) => {
                        (pod.keeps, pod.reuse) = (false, advice.reuse.unwrap_or(pod.reuse))
                    }
                    ToAgent::Saturated(saturated) => {
                        pod.refused += saturated.refused.unwrap();
                        pod.refusals += 1;
                    }
                    other => panic!("{other:?}"),
                }
            }
        }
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
fn a_pod_that_asks_for_nothing_is_given_nothing() {
    let mut fleet = Fleet::new(50, &[0; 3]);
    fleet.borrow(1, [0, 2, 0]);
    fleet.pass(10_000);
    assert_eq!(fleet.counts(), [0, 2, 0]);
}

#[test]
fn a_borrow_gathers_idle_permits_from_everyone() {
    let mut fleet = Fleet::new(50, &[5; 10]);
    fleet.pods[3].busy = 5;
    fleet.borrow(3, [0, 45, 0]);
    assert_eq!((fleet.counts()[3], fleet.pods[3].refused), (50, 0));
}

#[test]
fn a_borrow_is_refused_only_once_every_pod_has_answered_and_the_next_asks_none_again() {
    for idle_pod in 1..=40 {
        let mut fleet = Fleet::new(40, &[[0].as_slice(), &[1; 40]].concat());
        (1..=40).filter(|pod| *pod != idle_pod).for_each(|pod| fleet.pods[pod].busy = 1);
        fleet.borrow(0, [0, 1, 0]);
        assert_eq!((fleet.counts()[0], fleet.pods[0].refused), (1, 0));
        fleet.pods[0].busy = 1;
        let recalls = |fleet: &Fleet| fleet.pods.iter().map(|pod| pod.recalls).collect::<Vec<_>>();
        fleet.borrow(0, [0, 1, 0]);
        let before = recalls(&fleet);
        assert!(before[1..].iter().all(|recalls| *recalls > 0), "{before:?}");
        (0..4).for_each(|_| fleet.borrow(0, [0, 1, 0]));
        assert_eq!((fleet.pods[0].refused, recalls(&fleet)), (5, before));
    }
}

#[test]
fn a_first_release_borrow_for_short_calls_is_left_to_wait_and_then_refused_unless_it_got_all() {
    for (asked, released, refusals) in [(1, 0, 1), (1, 1, 0), (2, 1, 1)] {
        let mut fleet = Fleet::new(1 + released, &[0, 1, released]);
        (fleet.pods[1].busy, fleet.pods[2].busy) = (1, released);
        fleet.join(0, Dialect::First);
        let report = Report { hold_seconds: 0.02, ..Default::default() };
        fleet.allocator.handle_report(fleet.now, slot(0), &report);
        fleet.borrow(0, [0, asked, 0]);
        fleet.pass(20);
        fleet.pods[2].busy = 0;
        fleet.give_back(2, released, false);
        fleet.pass(29);
        assert_eq!((fleet.counts()[0], fleet.pods[0].refusals), (released, 0));
        fleet.pass(1);
        assert_eq!(fleet.pods[0].refusals, refusals, "{asked} asked for, {released} released");
    }
}

#[derive(Clone, Debug)]
enum Step {
    Borrow([u32; 3]),
    Return(u32),
    Work(u32),
    Report(f32),
    Rejoin(bool),
    Configure(u32, bool),
    Pass(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let some = || prop_oneof![Just(0), 0..20u32];
    prop_oneof![
        [some(), some(), some()].prop_map(Step::Borrow),
        (0..10u32).prop_map(Step::Return),
        (0..20u32).prop_map(Step::Work),
        (0.0..60.0f32).prop_map(Step::Report),
        any::<bool>().prop_map(Step::Rejoin),
        (0..40u32, any::<bool>()).prop_map(|(cap, by_caller)| Step::Configure(cap, by_caller)),
        (1..700u64).prop_map(Step::Pass),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn after_any_history_a_lone_busy_pod_gets_every_permit(
        steps in prop::collection::vec((0..5usize, step()), 0..80),
    ) {
        let mut fleet = Fleet::new(20, &[0; 5]);
        for (pod, step) in steps {
            match step {
                Step::Borrow(wants) => fleet.borrow(pod, wants),
                Step::Return(permits) => _ = fleet.give_back(pod, permits, false),
                Step::Work(calls) => fleet.work(pod, calls),
                Step::Report(demand) => {
                    let report = Report { demand, ..Default::default() };
                    fleet.allocator.handle_report(fleet.now, slot(pod), &report);
                }
                Step::Rejoin(sends_claims) => fleet.join(pod, Dialect::with_claims(sends_claims)),
                Step::Configure(cap, by_caller) => {
                    fleet.ledger.configure(&capped(cap), false);
                    fleet.allocator.configure(if by_caller { Fairness::Callers } else { Fairness::Pods }, Default::default());
                }
                Step::Pass(millis) => fleet.pass(millis),
            }
            fleet.settle(Vec::new());
        }

        fleet.ledger.configure(&capped(20), false);
        for pod in 0..5 {
            fleet.borrow(pod, [0; 3]);
        }
        fleet.pass(5_000);
        for pod in 0..5 {
            fleet.work(pod, 0);
            fleet.allocator.handle_report(fleet.now, slot(pod), &Report::default());
        }
        fleet.pods[0].busy = 20;
        fleet.borrow(0, [20 - fleet.counts()[0].min(20), 0, 0]);
        prop_assert_eq!(fleet.counts()[0].min(20), 20, "{:?}", fleet.counts());
    }
}

#[test]
fn claims_that_add_up_past_what_a_number_holds_still_get_the_idle_permits() {
    let mut fleet = Fleet::new(5, &[0, 0, 5]);
    fleet.allocator.leave(slot(2), &SlotName::default());
    fleet.borrow(0, [u32::MAX, 0, 0]);
    fleet.borrow(1, [1, 0, 0]);
    fleet.join(2, Dialect::Claims);
    fleet.settle(Vec::new());
    assert_eq!(fleet.counts(), [4, 1, 0]);
}

#[test]
fn a_slot_that_cannot_take_a_spare_permit_does_not_hold_up_the_line() {
    // The second pod claims a permit that it cannot have had.
    let mut fleet = Fleet::new(1, &[1, 1]);
    fleet.ledger.inherit(slot(2), SlotName::default(), 1);
    fleet.pods[0].busy = 1;
    fleet.give_back(1, 1, false);
    fleet.borrow(0, [1, 0, 0]);
    assert_eq!(fleet.counts()[0], 1);
}
