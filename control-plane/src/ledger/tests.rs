use proptest::prelude::*;

use super::*;

fn account(lease: u64) -> Account {
    Account::new(lease, 0)
}

/// A new leader's ledger, whose leases 0, 1, ... have these ceilings.
fn inherited(cap: u32, ceilings: &[u32]) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.set_cap(cap, true);
    for (lease, &ceiling) in (0..).zip(ceilings) {
        ledger.inherit(account(lease), ceiling);
    }
    ledger
}

#[test]
fn an_unheard_lease_counts_at_its_ceiling() {
    let mut ledger = inherited(10, &[10, 6]);
    ledger.attach(account(0), 1).unwrap();
    assert_eq!(ledger.grant(account(0), 4), None);
    assert_eq!(ledger.grant(account(0), 3), Some(Source::Headroom));
}

#[test]
fn a_raised_ceiling_counts_only_once_applied() {
    let mut ledger = inherited(10, &[0]);
    ledger.attach(account(0), 0).unwrap();
    assert!(ledger.propose_ceiling(account(0), 5));
    assert_eq!(ledger.grant(account(0), 1), None);
    ledger.apply_ceiling(account(0), 5);
    assert!(ledger.grant(account(0), 5).is_some());
    assert!(!ledger.propose_ceiling(account(0), 4));
}

#[test]
fn the_lowest_proposed_ceiling_is_in_force() {
    let mut ledger = inherited(10, &[0]);
    ledger.attach(account(0), 0).unwrap();
    assert!(ledger.propose_ceiling(account(0), 2) && ledger.propose_ceiling(account(0), 1));
    ledger.apply_ceiling(account(0), 2);
    assert_eq!(ledger.grant(account(0), 2), None);
}

#[test]
fn returned_permits_move_once_while_a_lease_is_unheard() {
    let mut ledger = inherited(10, &[10, 10, 10]);
    ledger.attach(account(0), 4).unwrap();
    ledger.attach(account(1), 0).unwrap();
    assert_eq!(ledger.free(), 0, "a ceiling's slack is not permits");
    ledger.take_back(account(0), 3).unwrap();
    assert_eq!(ledger.grant(account(1), 3), Some(Source::Spare));
    assert_eq!(ledger.free(), 0);
}

#[test]
fn a_lowering_leaves_no_spare() {
    let mut ledger = inherited(10, &[10]);
    ledger.attach(account(0), 10).unwrap();
    ledger.take_back(account(0), 2).unwrap();
    ledger.set_cap(3, false);
    ledger.take_back(account(0), 2).unwrap();
    assert_eq!((ledger.free(), ledger.excess()), (0, 3));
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
        let (mut cap, mut promised) = (8, 8);
        let mut ledger = inherited(cap, &[6; 3]);
        let mut held = [0; 3];
        let mut applied = [6; 3];
        let mut proposed: [VecDeque<u32>; 3] = Default::default();
        for (who, step) in steps {
            let of = account(who as u64);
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
                    ledger.inherit(of, 0);
                }
                Step::Elect(survivors) => {
                    for (applied, proposed) in applied.iter_mut().zip(&mut proposed) {
                        *applied = proposed.drain(..).take(survivors).last().unwrap_or(*applied);
                    }
                    ledger = inherited(cap, &applied);
                }
                Step::SetCap(new) => (cap, promised) = (new, promised.max(new)),
                Step::Enforce if ledger.counted() <= cap.into() => promised = cap,
                Step::Enforce => {}
            }
            ledger.set_cap(cap, cap == promised);
            prop_assert!(held.iter().sum::<u32>() <= promised);
            prop_assert!((0..3).all(|who| held[who] <= ledger.count(account(who as u64))));
        }
    }
}
