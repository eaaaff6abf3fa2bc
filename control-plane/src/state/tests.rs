use fleetcap_proto::{
    AgentId, Capabilities,
    words::{Mode, OnOutage},
};

use super::*;

fn name() -> LimitName {
    "v".parse().unwrap()
}

#[derive(Default)]
struct Log {
    state: State,
    index: u64,
}

impl Log {
    fn apply(&mut self, change: Change) -> Result<Applied, Fault> {
        self.index += 1;
        self.state.apply(
            self.index,
            1,
            Command { decided_term: 1, change: Some(change), ..Default::default() },
        )
    }

    fn set(&mut self, change: Patch) -> Result<Applied, Fault> {
        self.apply(Change::SetLimit(SetLimit::new(name(), change)))
    }

    fn set_cap(&mut self, cap: u32) -> u64 {
        self.set(Patch { max_concurrent: Some(cap), ..Default::default() }).unwrap();
        self.limit().version
    }

    fn open(&mut self) -> LeaseId {
        self.apply(Change::OpenLease(OpenLease {
            limit: name(),
            agent: AgentId(1),
            pod: "".into(),
            caller: "".into(),
            capabilities: Capabilities::HOLD,
        }))
        .unwrap();
        LeaseId(self.index)
    }

    fn mark_enforced(&mut self, version: u64) {
        self.apply(Change::MarkEnforced { name: name(), version }).unwrap();
    }

    fn delete(&mut self) {
        self.apply(Change::DeleteLimit { name: name(), if_version: None }).unwrap();
    }

    fn limit(&self) -> &Limit {
        self.state.limits.get(&name()).unwrap()
    }
}

#[test]
fn the_chunks_that_a_deposed_leader_left_are_no_part_of_the_next_list() {
    let mut log = Log::default();
    let limits = vec![(name(), Patch { max_concurrent: Some(1), ..Default::default() })];
    log.apply(Change::ApplyLimits { limits, more_follow: true, prune: false }).unwrap();
    log.state.apply(2, 2, Command::default()).unwrap();
    assert_eq!(
        log.apply(Change::ApplyLimits { limits: Vec::new(), more_follow: false, prune: false }),
        Ok(Applied::LimitsApplied(Vec::new()))
    );
}

#[test]
fn an_entry_decided_in_another_term_has_no_effect() {
    let mut log = Log::default();
    log.set_cap(5);
    let lease = log.open();
    let expiry = Some(Change::EndLease(lease));
    let applied = log.state.apply(9, 2, Command { decided_term: 1, change: expiry, ..Default::default() });
    assert_eq!(applied, Ok(Applied::Nothing));
    assert!(log.state.leases.get(lease).is_some());
}

#[test]
fn a_stale_enforced_mark_is_ignored_even_when_the_cap_is_the_same_again() {
    let mut log = Log::default();
    log.set_cap(2);
    log.open();
    let first = log.set_cap(1);
    log.set_cap(2);
    let second = log.set_cap(1);
    log.mark_enforced(first);
    assert_eq!(log.limit().loosest.cap, 2);
    log.mark_enforced(second);
    assert_eq!(log.limit().loosest.cap, 1);
}

#[test]
fn going_from_hold_to_stop_is_a_lowering() {
    let mut log = Log::default();
    log.set(Patch { max_concurrent: Some(5), on_outage: Some(OnOutage::Hold), ..Default::default() })
        .unwrap();
    log.open();
    assert!(log.limit().is_obeyed());
    log.set(Patch { on_outage: Some(OnOutage::Stop), ..Default::default() }).unwrap();
    assert!(!log.limit().is_obeyed());
}

#[test]
fn a_limit_made_again_inherits_the_tombstones_promise_and_leases_but_not_its_settings() {
    let mut log = Log::default();
    log.set(Patch { max_concurrent: Some(50), grace: Some(Duration::ZERO), ..Default::default() }).unwrap();
    let lease = log.open();
    log.delete();
    log.set_cap(10);
    assert_eq!((log.limit().loosest.cap, log.limit().settings().grace), (50, Settings::default().grace));
    assert!(log.limit().leases.contains(&lease));

    log.delete();
    log.apply(Change::EndLease(lease)).unwrap();
    assert_eq!(State { history: Default::default(), ..log.state }, State::default());
}

#[test]
fn a_shorter_lifetime_never_shortens_the_wait_for_an_older_lease() {
    let mut log = Log::default();
    log.set_cap(5);
    let old = log.open();
    log.set(Patch { lease_ttl: Some(Duration::from_secs(60)), ..Default::default() }).unwrap();
    log.set(Patch { lease_ttl: Some(Duration::from_secs(1)), ..Default::default() }).unwrap();
    let new = log.open();
    let lifetimes = [old, new].map(|id| log.state.leases.get(id).unwrap().longest_lifetime.as_secs());
    assert_eq!(lifetimes, [65, 6]);
    assert_eq!(State::decode(&log.state.encode()).unwrap(), log.state);
}

#[test]
fn setting_the_same_values_keeps_the_version_and_a_stale_version_changes_nothing() {
    let mut log = Log::default();
    let version = log.set_cap(5);
    assert_eq!(log.set_cap(5), version);
    let patch = Patch { max_concurrent: Some(9), ..Default::default() };
    let stale = log.apply(Change::SetLimit(SetLimit { if_version: Some(0), ..SetLimit::new(name(), patch) }));
    assert_eq!(stale, Err(Fault::StaleVersion { expected: 0, actual: version }));
    assert_eq!(log.limit().settings().max_concurrent, 5);
}

fn classes(classes: &[(&str, u32, Option<u32>)]) -> Patch {
    let record = |&(name, reserved, max): &(&str, u32, _)| {
        (name.into(), Class { reserved, lendable: 0, max, share: 1 })
    };
    Patch { classes: Some(classes.iter().map(record).collect()), ..Default::default() }
}

#[test]
fn every_tightening_is_a_lowering_and_no_loosening_is() {
    let per_key = |max| Patch { per_key_max: Some(max), ..Default::default() };
    let overrides = |caps: &[u32]| Patch {
        key_overrides: Some(caps.iter().map(|cap| ("k".into(), *cap)).collect()),
        ..Default::default()
    };
    let mode = |mode| Patch { mode: Some(mode), ..Default::default() };
    let mut log = Log::default();
    log.set_cap(10);
    log.open();
    for (change, tightens) in [
        (classes(&[("a", 0, None)]), false),
        (classes(&[("a", 0, Some(5))]), true),
        (classes(&[("a", 2, Some(6))]), false),
        (classes(&[]), true),
        (per_key(Some(3)), true),
        (overrides(&[4]), false),
        (overrides(&[]), true),
        (per_key(None), false),
        (mode(Mode::Observe), false),
        (mode(Mode::Enforce), true),
    ] {
        log.set(change.clone()).unwrap();
        assert_eq!(log.limit().is_obeyed(), !tightens, "{change:?}");
        assert_eq!(State::decode(&log.state.encode()).unwrap(), log.state);
        log.mark_enforced(log.limit().version);
    }
}

#[test]
fn reservations_past_the_cap_are_refused_but_a_lowering_under_them_is_not() {
    let mut log = Log::default();
    log.set_cap(10);
    let refusal = log.set(classes(&[("a", 6, None), ("b", 5, None)])).unwrap_err();
    assert!(refusal.to_string().contains("reserve 11 permits") && log.limit().settings().classes.is_empty());
    log.set(classes(&[("a", 6, None), ("b", 4, None)])).unwrap();
    log.set_cap(1);
    assert_eq!(log.limit().settings().classes.len(), 2);
}

/// The fixtures are of one node, which never hands over, so their logs cannot have every kind of entry.
#[test]
fn the_entries_of_version_2_keep_their_bytes() {
    let lease = LeaseId(7);
    for (change, bytes) in [
        (Change::RaiseVersion(Version(2)), &[0x7a, 2, 8, 2][..]),
        (Change::SetCapabilities(lease, Capabilities(5)), &[0x82, 1, 4, 8, 7, 16, 5]),
        (Change::ShortenLease { lease, version: 9 }, &[0x8a, 1, 4, 8, 7, 16, 9]),
        (Change::LowerCeilings(vec![(SlotRef::new(7, 3), 2)]), &[0x92, 1, 8, 10, 6, 8, 7, 16, 3, 24, 2]),
    ] {
        let command = Command { change: Some(change), ..Default::default() };
        assert_eq!(Command::decode(bytes).unwrap(), command);
        assert_eq!(command.encode(), bytes);
    }
}

fn rate(text: &str) -> Patch {
    Patch { max_rate: Some(Some(text.parse().unwrap())), ..Default::default() }
}

#[test]
fn a_limit_is_a_rate_or_not_for_life_and_a_refused_change_changes_nothing() {
    let cap = |calls| Patch { max_concurrent: Some(calls), ..Default::default() };
    let margin = Patch { rate_margin: Some(Some(Duration::ZERO)), ..Default::default() };
    let hold = Patch { on_outage: Some(OnOutage::Hold), ..Default::default() };
    for (first, is_deleted, second, problem) in [
        (cap(5), false, rate("5/s"), "max_rate: the limit has max_concurrent"),
        (rate("5/s"), false, cap(0), "max_concurrent: the limit has max_rate"),
        (cap(5), true, rate("5/s"), "a deleted limit of this name had max_concurrent"),
        (cap(5), false, margin.or(cap(5)), "rate_margin: it is only for"),
        (rate("5/s"), false, hold.or(rate("5/s")), "a rate cannot be kept under hold"),
        (rate("5/s"), false, classes(&[("a", 6, None)]).or(rate("5/s")), "max_rate is 5/1s"),
    ] {
        let mut log = Log::default();
        log.set(first).unwrap();
        if is_deleted {
            log.open();
            log.delete();
        }
        let before = log.state.clone();
        let file =
            Change::ApplyLimits { limits: vec![(name(), second.clone())], prune: true, more_follow: false };
        for refusal in [log.set(second), log.apply(file)].map(Result::unwrap_err) {
            assert!(refusal.to_string().contains(problem) && log.state == before, "{refusal}");
        }
    }
}

#[test]
fn the_entries_of_version_4_keep_their_bytes() {
    let spent = vec![(SlotId(3), 2, Duration::from_millis(5))];
    for (change, bytes) in [
        (
            Change::CloseLease { lease: LeaseId(7), spent },
            &[0xaa, 1, 10, 8, 7, 18, 6, 8, 3, 16, 2, 24, 5][..],
        ),
        (Change::ForgetSpent { limit: name(), indexes: vec![9] }, &[0xb2, 1, 6, 10, 1, b'v', 18, 1, 9]),
    ] {
        let command = Command { change: Some(change), ..Default::default() };
        assert_eq!(Command::decode(bytes).unwrap(), command);
        assert_eq!(command.encode(), bytes);
    }
}
