use proptest::prelude::*;

use super::*;
use crate::state::Class;

fn slot(lease: u64) -> SlotRef {
    SlotRef::new(lease, 0)
}

fn capped(max_concurrent: u32) -> Settings {
    Settings { max_concurrent, ..Default::default() }
}

fn free(ledger: &Ledger) -> u32 {
    ledger.sums().total().free()
}

/// A new leader's ledger, whose leases 0, 1, ... have these ceilings.
fn inherited(cap: u32, ceilings: &[u32]) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.configure(&capped(cap), true);
    for (lease, &ceiling) in (0..).zip(ceilings) {
        ledger.inherit(slot(lease), SlotName::default(), ceiling);
    }
    ledger
}

#[test]
fn an_unheard_lease_counts_at_its_ceiling() {
    let mut ledger = inherited(10, &[10, 6]);
    ledger.attach(slot(0), 1).unwrap();
    assert_eq!(ledger.grant(slot(0), 4), None);
    assert_eq!(ledger.grant(slot(0), 3), Some(Source::Headroom));
}

#[test]
fn spent_permits_become_spare_only_if_their_lease_was_attached() {
    let mut ledger = inherited(10, &[10, 10]);
    ledger.attach(slot(0), 4).unwrap();
    let (of_attached, of_earlier_term) =
        (ledger.keep_spent(slot(0), 3).unwrap(), ledger.inherit_spent(SlotName::default(), 2));
    ledger.remove(slot(0));
    assert_eq!(free(&ledger), 1);
    // An earlier leader may have granted these again, to the lease that is unheard.
    ledger.free_spent(of_earlier_term);
    assert_eq!(free(&ledger), 1);
    ledger.free_spent(of_attached);
    assert_eq!(free(&ledger), 4);
}

#[test]
fn a_raised_ceiling_counts_only_once_applied() {
    let mut ledger = inherited(10, &[0]);
    ledger.attach(slot(0), 0).unwrap();
    assert!(ledger.propose_ceiling(slot(0), 5));
    assert_eq!(ledger.grant(slot(0), 1), None);
    ledger.apply_ceiling(slot(0), 5);
    assert!(ledger.grant(slot(0), 5).is_some());
    assert!(!ledger.propose_ceiling(slot(0), 4));
}

#[test]
fn the_lowest_proposed_ceiling_is_in_force() {
    let mut ledger = inherited(10, &[0]);
    ledger.attach(slot(0), 0).unwrap();
    assert!(ledger.propose_ceiling(slot(0), 2) && ledger.propose_ceiling(slot(0), 1));
    ledger.apply_ceiling(slot(0), 2);
    assert_eq!(ledger.grant(slot(0), 2), None);
}

#[test]
fn returned_permits_move_once_while_a_lease_is_unheard() {
    let mut ledger = inherited(10, &[10, 10, 10]);
    ledger.attach(slot(0), 4).unwrap();
    ledger.attach(slot(1), 0).unwrap();
    assert_eq!(free(&ledger), 0, "a ceiling's slack is not permits");
    ledger.take_back(slot(0), 3).unwrap();
    assert_eq!(ledger.grant(slot(1), 3), Some(Source::Spare));
    assert_eq!(free(&ledger), 0);
}

#[test]
fn a_lowering_leaves_no_spare() {
    let mut ledger = inherited(10, &[10]);
    ledger.attach(slot(0), 10).unwrap();
    ledger.take_back(slot(0), 2).unwrap();
    ledger.configure(&capped(3), false);
    ledger.take_back(slot(0), 2).unwrap();
    assert_eq!((free(&ledger), ledger.sums().excess()), (0, 3));
}

fn class(reserved: u32, lendable: u32, max: Option<u32>) -> Class {
    Class { reserved, lendable, max, share: 1 }
}

/// SlotRef n stands for the nth class and key, and has room for anything.
fn attached(settings: &Settings, names: &[(&str, &str)]) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.configure(settings, true);
    for (lease, (class, key)) in (0..).zip(names) {
        ledger.inherit(slot(lease), SlotName::unchecked(class, key), 1_000);
        ledger.attach(slot(lease), 0).unwrap();
    }
    ledger
}

#[test]
fn a_grant_must_pass_its_class_and_its_key_and_a_key_spans_classes() {
    let (classes, key_overrides) = ([("c".into(), class(0, 0, Some(4)))].into(), [("big".into(), 6)].into());
    let settings = Settings { classes, per_key_max: Some(3), key_overrides, ..capped(10) };
    let mut ledger =
        attached(&settings, &[("c", "k"), ("", "k"), ("c", "big"), ("", "big"), ("undefined", "")]);
    let free = |ledger: &Ledger| [0, 1, 2, 3, 4].map(|lease| ledger.free_for(slot(lease)));
    assert_eq!(free(&ledger), [3, 3, 4, 6, 0]);
    ledger.grant(slot(0), 2).unwrap();
    assert_eq!(free(&ledger), [1, 1, 2, 6, 0]);
    assert_eq!(ledger.grant(slot(1), 2), None);

    (0..5).for_each(|lease| ledger.remove(slot(lease)));
    assert_eq!((ledger.sums().key_count(), ledger.sums().class_names().count()), (0, 1));
}

#[test]
fn what_is_reserved_and_not_lent_is_withheld_from_others_and_shrinks_with_the_cap() {
    let classes = [("web".into(), class(24, 12, None)), ("jobs".into(), class(6, 0, None))].into();
    let settings = Settings { classes, ..capped(30) };
    let mut ledger = attached(&settings, &[("web", ""), ("jobs", ""), ("", "")]);
    let free = |ledger: &Ledger| [0, 1, 2].map(|lease| ledger.free_for(slot(lease)));
    assert_eq!(free(&ledger), [24, 18, 12]);
    ledger.configure(&Settings { max_concurrent: 15, ..settings.clone() }, true);
    assert_eq!(free(&ledger), [12, 9, 6]);

    ledger.configure(&settings, true);
    ledger.grant(slot(2), 12).unwrap();
    ledger.expect_use("web", 20);
    assert_eq!((free(&ledger), ledger.sums().excess()), ([12, 6, 0], 8));
}

#[derive(Clone, Debug)]
enum Step {
    Attach,
    Return(u32),
    Grant(u32),
    /// A grant that the agent never receives, after which it must attach again.
    LoseGrant(u32),
    Propose(u32),
    Apply,
    Expire,
    /// A new leader inherits the applied ceilings and this many of each lease's proposed ones.
    Elect(usize),
    SetCap(u32),
    Enforce,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => Just(Step::Attach),
        4 => (0..5u32).prop_map(Step::Return),
        8 => (1..5u32).prop_map(Step::Grant),
        1 => (1..5u32).prop_map(Step::LoseGrant),
        4 => (0..12u32).prop_map(Step::Propose),
        4 => Just(Step::Apply),
        1 => Just(Step::Expire),
        1 => (0..3usize).prop_map(Step::Elect),
        1 => (0..12u32).prop_map(Step::SetCap),
        1 => Just(Step::Enforce),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(2_000))]

    #[test]
    fn what_agents_really_hold_never_exceeds_the_promise(
        steps in prop::collection::vec((0..3usize, step()), 0..150),
    ) {
        // Leases 0 and 1 share a class and leases 1 and 2 a key, whose caps go up and down with the limit's.
        let settings = |cap: u32| Settings {
            classes: [("c".into(), class(0, 0, Some(cap * 3 / 4)))].into(),
            per_key_max: Some(cap / 2),
            ..capped(cap)
        };
        let name = |who: usize| SlotName::unchecked(["c", "c", ""][who], ["", "k", "k"][who]);
        let inherited = |cap, enforced, ceilings: [u32; 3]| {
            let mut ledger = Ledger::default();
            ledger.configure(&settings(cap), enforced);
            (0..3).for_each(|who| ledger.inherit(slot(who as u64), name(who), ceilings[who]));
            ledger
        };
        let (mut cap, mut promised) = (8, 8);
        let mut ledger = inherited(cap, true, [6; 3]);
        let mut held = [0; 3];
        let mut applied = [6; 3];
        let mut proposed: [VecDeque<u32>; 3] = Default::default();
        for (who, step) in steps {
            let of = slot(who as u64);
            match step {
                Step::Attach => ledger.attach(of, held[who]).unwrap(),
                Step::Return(n) if n <= held[who] && ledger.is_attached(of) => {
                    held[who] -= n;
                    ledger.take_back(of, n).unwrap();
                }
                Step::Return(n) => prop_assert!(ledger.take_back(of, ledger.count(of) + n + 1).is_err()),
                Step::Grant(n) => held[who] += ledger.grant(of, n).map_or(0, |_| n),
                Step::LoseGrant(n) => drop(ledger.grant(of, n)),
                Step::Propose(n) => proposed[who].extend(ledger.propose_ceiling(of, n).then_some(n)),
                Step::Apply => {
                    if let Some(ceiling) = proposed[who].pop_front() {
                        applied[who] = ceiling;
                        ledger.apply_ceiling(of, ceiling);
                    }
                }
                Step::Expire => {
                    (held[who], applied[who], proposed[who]) = (0, 0, VecDeque::new());
                    ledger.remove(of);
                    ledger.inherit(of, name(who), 0);
                }
                Step::Elect(survivors) => {
                    for (applied, proposed) in applied.iter_mut().zip(&mut proposed) {
                        *applied = proposed.drain(..).take(survivors).next_back().unwrap_or(*applied);
                    }
                    ledger = inherited(cap, cap == promised, applied);
                }
                Step::SetCap(new) => (cap, promised) = (new, promised.max(new)),
                Step::Enforce if ledger.sums().all_fit() => promised = cap,
                Step::Enforce => {}
            }
            ledger.configure(&settings(cap), cap == promised);
            prop_assert!(held.iter().sum::<u32>() <= promised);
            prop_assert!(held[0] + held[1] <= promised * 3 / 4 && held[1] + held[2] <= promised / 2);
            prop_assert!((0..3).all(|who| held[who] <= ledger.count(slot(who as u64))));
        }
    }
}
