//! The failures that an agent's rules prevent, each as a short script against the real protocol and pool.

use std::{sync::Arc, time::Duration};

use fleetcap_agent::{
    pool::{Pool, Refusal},
    protocol::{Action, Agent},
};
use fleetcap_proto::{Moment, SlotName, v1::*};
use fleetcap_tests::sim::{millis, secs};

const LEASE: u64 = 7;

struct Script {
    agent: Agent,
    pool: Arc<Pool>,
    now: Moment,
}

fn terms(lease_id: u64) -> LeaseTerms {
    LeaseTerms { lease_id, version: 1, lease_ttl_ms: 10_000, grace_ms: 5_000, ..Default::default() }
}

fn hello(term: u64) -> ToAgent {
    ToAgent::Hello(Hello { cluster_id: 1, term, leader_address: String::new(), takes_claims: true })
}

impl Script {
    /// An agent that has just been granted 3 permits by the leader of term 2.
    fn new() -> Self {
        let now = Moment::ZERO + secs(100);
        let (agent, pool) = crate::lone_agent(now);
        let mut script = Self { agent, pool, now };
        script.pass(Duration::ZERO);
        script.hear(hello(2));
        script.hear(ToAgent::Renewed(Renewed::default()));
        script.hear(ToAgent::Opened(Opened {
            limit: "vendor".into(),
            terms: Some(terms(LEASE)),
            ..Default::default()
        }));
        script.grant(LEASE, 3);
        script
    }

    fn pass(&mut self, time: Duration) -> Vec<Action> {
        self.now = self.now + time;
        self.agent.handle_notified(self.now, self.pool.clone());
        self.agent.act(self.now);
        std::iter::from_fn(|| self.agent.poll_action()).collect()
    }

    fn hear(&mut self, message: ToAgent) -> Vec<Action> {
        self.agent.handle_message(self.now, message);
        self.pass(Duration::ZERO)
    }

    fn grant(&mut self, lease_id: u64, permits: u32) {
        self.hear(ToAgent::Grant(Grant { lease_id, permits, ..Default::default() }));
    }

    fn redial(&mut self, term: u64) -> Vec<Action> {
        self.agent.handle_disconnected(self.now, "cut");
        assert!(matches!(self.pass(secs(1))[..], [Action::HangUp, Action::Dial]));
        self.hear(hello(term))
    }
}

fn returned(actions: &[Action]) -> u32 {
    actions
        .iter()
        .map(|action| if let Action::Send(ToLeader::Return(it)) = action { it.permits } else { 0 })
        .sum()
}

fn attach(actions: &[Action]) -> &Attach {
    let Action::Send(ToLeader::Attach(attach)) = &actions[0] else { panic!("{actions:?}") };
    attach
}

#[test]
fn a_permit_in_use_is_returned_only_when_its_call_ends_and_is_reported_until_then() {
    let mut script = Script::new();
    let [ended, _running] = [(); 2].map(|()| script.pool.try_begin(&script.now).unwrap());
    let drain = Recall { lease_id: LEASE, slot: 0, permits: 3, drain: true, ..Recall::default() };
    assert_eq!(returned(&script.hear(ToAgent::Recall(drain))), 1);
    script.pool.release(ended, &script.now);
    assert_eq!(script.pool.try_acquire(script.now, 1).unwrap_err(), Refusal::Full);
    assert_eq!(returned(&script.pass(Duration::ZERO)), 1);
    assert_eq!(attach(&script.redial(2)).holdings[0].permits, 1);
}

#[test]
fn an_agent_that_has_seen_a_later_term_never_goes_back() {
    let mut script = Script::new();
    let epoch = attach(&script.redial(3)).epoch;
    assert!(matches!(script.redial(2)[..], [Action::HangUp]));
    assert!(attach(&script.redial(3)).epoch > epoch);
}

#[test]
fn a_late_answer_gives_only_what_is_left_since_the_renewal_was_sent() {
    let mut script = Script::new();
    assert!(script.pass(secs(2)).iter().any(|action| matches!(action, Action::Send(ToLeader::Renew(_)))));
    let sent = script.now;
    script.pass(millis(1_900));
    script.hear(ToAgent::Renewed(Renewed { leases: vec![terms(LEASE)], fleet_size: 1 }));
    let call = script.pool.try_begin(&(sent + millis(9_999))).unwrap();
    assert_eq!(script.pool.try_acquire(sent + secs(10), 1).unwrap_err(), Refusal::NoLease);
    let lost_after = |wait| script.pool.is_lost(call.call_id(), &(sent + millis(wait)));
    assert_eq!((lost_after(14_899), lost_after(14_900)), (false, true));
}

#[test]
fn a_call_is_warned_its_notice_before_the_loss_but_never_while_its_lease_is_valid() {
    let mut script = Script::new();
    let group = script.pool.group.clone();
    for hold in [false, true, false] {
        script.pass(secs(2));
        script.hear(ToAgent::Renewed(Renewed {
            leases: vec![LeaseTerms { hold, ..terms(LEASE) }],
            fleet_size: 1,
        }));
        let warnings = [0, 2, 60].map(|notice| group.guard.warn_at(secs(notice)));
        let expected = [14_900, 12_900, 10_000].map(|after| script.now + millis(after));
        assert_eq!(warnings, if hold { [Moment::NEVER; 3] } else { expected });
    }
}

#[test]
fn the_slot_of_a_class_that_does_not_exist_is_closed_once_it_is_idle() {
    for unknown_class in [true, false] {
        let mut script = Script::new();
        let pool = script.pool.group.pool(&SlotName::new("web", "").unwrap());
        pool.note_miss(script.now, 1);
        script.agent.handle_notified(script.now, pool);
        let asked =
            |action| if let Action::Send(ToLeader::Borrow(it)) = action { Some(it.slot) } else { None };
        let slot = script.pass(Duration::ZERO).into_iter().find_map(asked).unwrap();
        script.hear(ToAgent::Saturated(Saturated {
            lease_id: LEASE,
            slot,
            unknown_class,
            ..Default::default()
        }));
        for _ in 0..10 {
            script.pass(millis(500));
        }
        assert_eq!(script.pool.group.pools().len(), if unknown_class { 1 } else { 2 });
    }
}

#[test]
fn a_lease_that_an_answer_leaves_out_is_not_renewed_and_a_later_one_revives_its_permits() {
    let mut script = Script::new();
    for _ in 0..6 {
        script.pass(secs(2));
        script.hear(ToAgent::Renewed(Renewed::default()));
    }
    assert_eq!(script.pool.try_acquire(script.now, 1).unwrap_err(), Refusal::NoLease);
    script.pass(secs(2));
    script.hear(ToAgent::Renewed(Renewed { leases: vec![terms(LEASE)], fleet_size: 1 }));
    assert!((0..3).all(|_| script.pool.try_begin(&script.now).is_some()));
}

#[test]
fn calls_left_over_from_an_expired_lease_take_up_room_but_are_never_reported_as_permits() {
    let mut script = Script::new();
    let old_call = script.pool.try_begin(&script.now).unwrap();
    script.hear(ToAgent::Expired(Expired { lease_id: LEASE, forced: false }));
    assert!(script.pool.is_lost(old_call.call_id(), &script.now));
    script.hear(ToAgent::Opened(Opened {
        limit: "vendor".into(),
        terms: Some(terms(8)),
        ..Default::default()
    }));
    assert_eq!(attach(&script.redial(2)).holdings, [Holding { lease_id: 8, slot: 0, permits: 0 }]);
    script.grant(8, 2);
    assert!(script.pool.try_begin(&script.now).is_some() && script.pool.try_begin(&script.now).is_none());
}
