//! No sequence of messages, however senseless, panics a node or an agent.

use fleetcap_control_plane::{
    consensus::{PeerInput, Store},
    replica::{self, Output, Replica},
};
use fleetcap_proto::{
    Moment, Version,
    internal::{
        ChangeMember, Cluster, Command, Founder, MemberRecord, OpenLease, SetCeiling, SetLimit, StateImage,
        command::Change,
    },
    v1::*,
};
use fleetcap_tests::sim::{disk::SimulatedDisk, millis, secs};
use proptest::{collection::vec, prelude::*, sample::select};
use prost::Message as _;
use protobuf::ProtobufEnum;
use raft::prelude::{ConfChange, ConfChangeType, ConfState, Entry, EntryType, Message, MessageType};

use crate::{
    calls_of,
    costs::{by_cost, cap},
    fleet,
    rates::{fleet_with, rate},
    seeded,
};

/// Mostly small enough to mean something.
fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![30 => 0..8u64, 1 => Just(u64::MAX), 1 => Just(u64::from(u32::MAX))]
}

fn to_leader() -> impl Strategy<Value = ToLeader> {
    let amount = prop_oneof![0.0..50.0f32, prop::num::f32::ANY];
    (0..16, 0..14u64, number(), number(), any::<bool>(), amount).prop_map(
        |(kind, lease_id, a, b, flag, amount)| {
            let (permits, slot) = (a as u32, if b > 4 { b } else { 0 });
            let (class, key) = (
                if b == 7 && flag { "?" } else { "" }.to_owned(),
                if slot > 0 { (slot % 2).to_string() } else { String::new() },
            );
            let spent = vec![SpentPermits { slot, permits, left_ms: b as u32 }; b as usize % 3];
            match kind {
                0 => {
                    let holdings = vec![Holding { lease_id, slot, permits }; b as usize % 3];
                    ToLeader::Attach(Attach {
                        agent_id: 1,
                        pod: String::new(),
                        term: 1,
                        epoch: b,
                        holdings,
                        capabilities: flag.then_some(a),
                        sends_claims: a % 2 == 0,
                        program: String::new(),
                    })
                }
                1 | 2 => ToLeader::Open(Open { limit: if a == 0 { "?" } else { "vendor" }.into() }),
                3 => ToLeader::Renew(Renew {
                    leases: vec![
                        Renewal { lease_id, obeyed_version: a, ..Default::default() };
                        b as usize % 3
                    ],
                }),
                4 | 5 => {
                    let (demand, hold_seconds) = (amount, amount / a as f32);
                    ToLeader::Report(Report {
                        lease_id,
                        slot,
                        in_flight: permits,
                        waiting: permits,
                        demand,
                        hold_seconds,
                        leaving: b == 4,
                        listening: b as u32,
                        wait_ms: permits,
                        cools_in_ms: flag.then_some(permits),
                        spent,
                        class,
                        key,
                    })
                }
                6..=8 => {
                    let claim = (kind > 6).then(|| Claim {
                        queued: if flag { permits } else { 0 },
                        borrowing: b as u32,
                        tries: permits / 2,
                        granted: if kind == 7 { 0 } else { permits },
                        refused: b as u32 / 4,
                        waited_us: vec![a; b as usize % 20],
                        time_left_ms: permits,
                        most: flag.then_some(b as u32),
                        costs: [permits, b as u32].repeat(lease_id as usize),
                        highest_cost: b as u32,
                    });
                    ToLeader::Borrow(Borrow { lease_id, slot, permits, queued: flag, class, key, claim })
                }
                9 | 10 => ToLeader::Return(Return {
                    lease_id,
                    slot,
                    permits: permits / 3,
                    in_flight: b as u32,
                    answers_recall: flag,
                    cools_in_ms: (b > 2).then_some(permits),
                    spent,
                }),
                11 => ToLeader::CloseSlot(CloseSlot { lease_id, slot }),
                12 => {
                    let calls = Calls {
                        admitted: permits,
                        refused: permits,
                        would_refuse: permits,
                        ok: permits,
                        pushed_back: permits,
                        failed: permits,
                        timed_out: permits,
                        abandoned: permits,
                        unanswered: permits,
                        waited_us: a,
                        signals: b as u32,
                        admitted_cost: a,
                        refused_cost: b,
                    };
                    ToLeader::Traffic(Traffic {
                        lease_id,
                        calls: [(class, calls)].into(),
                        holds: [(b as u32, permits)].into(),
                    })
                }
                13 | 14 => ToLeader::Pushback(Pushback {
                    lease_id,
                    pauses: vec![
                        Pause { key: flag.then_some(key), left_ms: permits, age_ms: b as u32 };
                        b as usize % 3
                    ],
                    signals: vec![Signal { age_us: a, ok_before: b as u32 }; b as usize % 70],
                    soft_target: flag.then_some(permits),
                }),
                _ => ToLeader::Close(Close { lease_id, spent }),
            }
        },
    )
}

fn to_agent() -> impl Strategy<Value = ToAgent> {
    (0..13, 0..3u64, number(), number(), any::<bool>()).prop_map(|(kind, lease_id, a, b, flag)| {
        let (limit, permits, keep_idle) = ("vendor".to_owned(), a as u32, flag.then_some(b as u32));
        let reuse = (a % 2 == 1).then_some(b as u32);
        let (lease_ttl_ms, grace_ms) = (permits.saturating_mul(500), b as u32);
        let terms = LeaseTerms {
            lease_id,
            version: a,
            lease_ttl_ms,
            grace_ms,
            hold: flag,
            deleted: b == 5,
            observe: b == 4,
            has_unheard: b == 2,
            max_pause_ms: permits,
            pause_by_key: b == 3,
            adapt: flag,
            soft_target: reuse,
            window_ms: if a % 4 == 3 { b as u32 } else { 0 },
            margin_ms: grace_ms,
            max_cost: (a % 3 == 2).then_some(b as u32),
            links: ["other", "vendor", "other"].map(|it| Link { limit: it.into(), classes: Vec::new() })
                [..a as usize % 4]
                .into(),
        };
        match kind {
            0 => ToAgent::Hello(Hello {
                cluster_id: u64::from(b == 0),
                term: a,
                leader_address: String::new(),
                takes_claims: flag,
            }),
            1 | 2 => ToAgent::Opened(Opened {
                limit,
                terms: (b != 1).then_some(terms),
                permits_are_scarce: b == 2,
            }),
            3 => ToAgent::OpenRefused(OpenRefused {
                limit,
                unknown_limit: flag,
                unauthorized: permits % 2 == 1,
                detail: String::new(),
            }),
            4 => ToAgent::Renewed(Renewed { leases: vec![terms], fleet_size: 1 }),
            5 => ToAgent::RenewNow(RenewNow {}),
            6 => ToAgent::Expired(Expired { lease_id, forced: flag }),
            7 | 8 => ToAgent::Grant(Grant { lease_id, slot: 0, permits, keep_idle, reuse }),
            9 => ToAgent::Recall(Recall {
                lease_id,
                slot: 0,
                permits,
                drain: flag,
                last: b > 3,
                wanted: b as u32,
            }),
            10 => ToAgent::Saturated(Saturated {
                lease_id,
                slot: 0,
                quiet_ms: permits,
                unknown_class: flag,
                unauthorized: permits % 2 == 1,
                refused: reuse,
                cap: b as i32,
                room_in_ms: permits,
                room: b as u32,
                max_cost: (b == 6).then_some(permits),
            }),
            11 => ToAgent::Paused(Paused {
                lease_id,
                pauses: vec![Pause { key: reuse.map(|_| String::new()), left_ms: permits, age_ms: 0 }],
                resume: flag,
            }),
            _ => ToAgent::Advice(Advice { lease_id, slot: 0, keep_idle, reuse }),
        }
    })
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_senseless_agent_takes_nothing_from_an_honest_one(steps in vec((0..2usize, to_leader(), 0..30u64), 0..120)) {
        let mut world = match steps.len() % 5 {
            0 => fleet_with(rate("10/1h"), 1),
            1 => fleet_with(by_cost(rate("10/1h")), 1),
            2 => fleet_with(by_cost(cap(10)), 1),
            _ => fleet(10, &[0.0]),
        };
        let on_pushback = (steps.len() % 2 == 0).then_some(fleetcap_proto::words::OnPushback::Adapt);
        world.set(0, fleetcap_control_plane::state::Patch { on_pushback, ..Default::default() });
        world.offer(0, 0, 4, secs(100), fleetcap_tests::sim::Wait::Borrow);
        world.run_for(millis(100));
        let leader = world.leader().unwrap();
        let mut streams = [None; 2];
        for (epoch, (which, mut message, pause)) in (10..).zip(steps) {
            let (stream, own_lease) = streams[which].get_or_insert_with(|| {
                let stream = world.open_raw(leader);
                if pause > 3 {
                    let term = world.nodes[leader].leading_term().unwrap();
                    let attach = Attach { agent_id: which as u64, term, epoch, capabilities: Some(63), sends_claims: pause > 10, ..Default::default() };
                    world.send_raw(stream, ToLeader::Attach(attach));
                    world.send_raw(stream, ToLeader::Open(Open { limit: "vendor".into() }));
                }
                (stream, 0)
            });
            if let ToLeader::Report(Report { lease_id, .. }) | ToLeader::Borrow(Borrow { lease_id, .. })
            | ToLeader::Return(Return { lease_id, .. }) | ToLeader::Close(Close { lease_id, .. })
            | ToLeader::CloseSlot(CloseSlot { lease_id, .. }) | ToLeader::Traffic(Traffic { lease_id, .. })
            | ToLeader::Pushback(Pushback { lease_id, .. }) = &mut message
                && *lease_id > 3
            {
                *lease_id = *own_lease;
            }
            world.send_raw(*stream, message);
            world.run_for(millis(pause));
            for answer in world.take_raw(*stream) {
                match (answer, &mut streams[which]) {
                    (Ok(ToAgent::Opened(opened)), Some((_, own_lease))) => *own_lease = opened.terms.unwrap().lease_id,
                    (Err(_), stream) => *stream = None,
                    _ => {}
                }
            }
            let limit = world.view(0).unwrap();
            prop_assert!(limit.granted() <= 10 && limit.leases[0].permits() >= 4 && calls_of(&world, 0) == 4);
        }
    }

    #[test]
    fn an_agent_never_admits_more_than_it_was_granted(steps in vec((to_agent(), 0..400u64, 0..3), 0..150)) {
        let mut now = Moment(1);
        let (mut agent, pool) = crate::lone_agent(now);
        let (mut granted, mut calls) = (0, Vec::new());
        for (message, pause, callers) in steps {
            now = now + millis(pause);
            agent.act(now);
            if std::iter::from_fn(|| agent.poll_action()).any(|action| matches!(action, fleetcap_agent::protocol::Action::Dial)) {
                agent.handle_message(now, ToAgent::Hello(Hello { cluster_id: 0, term: 9, ..Default::default() }));
                agent.act(now);
            }
            granted += if let ToAgent::Grant(grant) = &message { grant.permits as usize } else { 0 };
            agent.handle_message(now, message);
            calls.extend((0..callers).filter_map(|_| pool.try_acquire(now, 1).ok()));
            prop_assert!(calls.len() <= granted && pool.semaphore.in_flight() as usize == calls.len());
            calls.pop_if(|_| pause % 3 == 0).map(|call| pool.release(call, &now));
        }
    }
}

#[derive(Debug)]
struct Forgery {
    kind: MessageType,
    numbers: Vec<u64>,
    reject: bool,
}

impl Forgery {
    /// Its numbers lie around the node's own, so that it gets past the first checks.
    fn aimed_at(&self, term: u64, last_index: u64) -> Message {
        let near = |own: u64, which: usize| {
            own.saturating_sub(2).saturating_add(self.numbers[which] % 5).max(self.numbers[which] & !7)
        };
        let mut message = Message {
            msg_type: self.kind,
            to: 1,
            from: 2 + self.numbers[0] % 3,
            reject: self.reject,
            ..Default::default()
        };
        (message.term, message.log_term, message.commit_term) =
            (near(term + 1, 1), near(term, 2), near(term, 3));
        (message.index, message.commit, message.reject_hint) =
            (near(last_index, 4), near(last_index, 5), near(last_index, 3));
        message.context = self.numbers[2].to_be_bytes().to_vec().into();
        let changes = [
            Change::SetLimit(SetLimit {
                name: "vendor".into(),
                max_concurrent: Some(self.numbers[3] as u32),
                ..Default::default()
            }),
            Change::OpenLease(OpenLease { limit: "vendor".into(), ..Default::default() }),
            Change::SetCeiling(SetCeiling {
                lease_id: near(last_index, 0),
                slot: 0,
                ceiling: self.numbers[5] as u32,
                ..Default::default()
            }),
        ];
        let member = [None, Some(false), Some(true)][self.numbers[1] as usize % 3]
            .map(|learner| MemberRecord { learner, ..Default::default() });
        let change_type = match &member {
            Some(member) if member.learner => ConfChangeType::AddLearnerNode,
            Some(_) => ConfChangeType::AddNode,
            None => ConfChangeType::RemoveNode,
        };
        let conf_change = ConfChange { change_type, node_id: self.numbers[4] % 5, ..Default::default() };
        let changes = changes
            .into_iter()
            .chain([Change::ChangeMember(ChangeMember { raft_id: conf_change.node_id, member })]);
        for (offset, change) in (1..).zip(changes).take(self.numbers[6] as usize % 5) {
            let data =
                Command { decided_term: message.term, request_id: 1, change: Some(change), author: None }
                    .encode_to_vec()
                    .into();
            let mut entry = Entry {
                index: message.index.wrapping_add(offset),
                term: message.term,
                data,
                ..Default::default()
            };
            if offset == 4 {
                entry.entry_type = EntryType::EntryConfChange;
                entry.context = std::mem::replace(
                    &mut entry.data,
                    protobuf::Message::write_to_bytes(&conf_change).unwrap().into(),
                );
            }
            message.entries.push(entry);
        }
        let members = (1..=3).map(|id| (id, MemberRecord::default())).collect();
        message.mut_snapshot().data = StateImage { members, ..Default::default() }.encode_to_vec().into();
        let (index, term) = (message.commit, message.log_term);
        let snapshot = message.mut_snapshot().mut_metadata();
        (snapshot.index, snapshot.term) = (index, term);
        snapshot.set_conf_state(ConfState::from((vec![1, 2, 3], [])));
        message
    }
}

fn forgery() -> impl Strategy<Value = Forgery> {
    use MessageType::*;
    let winning = select(
        &[MsgAppend, MsgAppendResponse, MsgRequestVoteResponse, MsgRequestPreVoteResponse, MsgTimeoutNow][..],
    );
    (prop_oneof![select(MessageType::values()), winning], vec(number(), 7), prop::bool::weighted(0.2))
        .prop_map(|(kind, numbers, reject)| Forgery { kind, numbers, reject })
}

proptest! {
    #![proptest_config(seeded(5_000))]

    #[test]
    fn forged_raft_messages_leave_a_node_running_and_able_to_restart(steps in vec((forgery(), 0..8u64), 0..100)) {
        let start = |now, disk: &SimulatedDisk| {
            let founders = (1..=3).map(|raft_id| Founder { raft_id, ..Default::default() }).collect();
            let logger = slog::Logger::root(slog::Discard, slog::o!());
            let config = replica::Config { raft_id: 1, cluster: Cluster { id: 1, founders }, newest_version: Version::NEWEST, seed: 1, snapshot_every: 4, logger };
            Replica::new(now, config, disk.load().unwrap())
        };
        let (mut now, mut disk, mut writing) = (Moment::ZERO, SimulatedDisk::default(), false);
        let mut replica = start(now, &disk).unwrap();
        for (forgery, turn) in steps {
            let last_index = disk.0.entries.last().map_or(disk.0.snapshot.get_metadata().index, |entry| entry.index);
            replica.handle_peer(now, PeerInput::Message(Box::new(forgery.aimed_at(replica.term(), last_index)), Version::NEWEST));
            // Some messages share a turn, and some arrive during a write.
            for _ in 0..turn / 2 {
                now = now + millis(50);
                if std::mem::take(&mut writing) {
                    replica.handle_written();
                }
                replica.handle_timeout(now);
                while let Some(output) = replica.poll(now) {
                    match output {
                        Output::Write(batch) => {
                            disk.write(&batch).unwrap();
                            writing = true;
                        }
                        Output::Encode { state, index, term } => replica.handle_encoded(state.snapshot(index, term)),
                        _ => {}
                    }
                }
            }
        }
        prop_assert!(start(now, &disk).is_ok());
    }
}
