//! Agents' streams. Each direction keeps its order, and may stall, or fall silent for good.

use std::{collections::VecDeque, time::Duration};

use fleetcap_control_plane::{fault::Fault, leader::StreamId};
use fleetcap_proto::{
    Moment,
    v1::{ToAgent, ToLeader},
};

use super::{Event, World, millis, trace};

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    ToLeader,
    ToAgent,
}

pub struct Stream {
    /// `None` for a stream that a script speaks on by hand.
    pub pod: Option<usize>,
    pub dialled: usize,
    /// The node that has it, which is another than the one dialled if that relays it.
    pub leader: Option<usize>,
    /// `None` closes the stream.
    up: VecDeque<Option<ToLeader>>,
    down: VecDeque<Option<ToAgent>>,
    /// By direction.
    pub stalled_until: [Moment; 2],
    received_by_script: Vec<Result<ToAgent, Fault>>,
}

impl World {
    /// Opens a stream for a script that plays an agent.
    pub fn open_raw(&mut self, node: usize) -> u64 {
        let id = self.add_stream(None, node);
        self.hand_to(id, node);
        id
    }

    pub fn send_raw(&mut self, stream: u64, message: ToLeader) {
        self.drive_node(self.streams[&stream].dialled, |replica, now| {
            replica.handle_stream_message(now, StreamId(stream), message);
        });
    }

    pub fn take_raw(&mut self, stream: u64) -> Vec<Result<ToAgent, Fault>> {
        std::mem::take(&mut self.streams.get_mut(&stream).unwrap().received_by_script)
    }

    pub(super) fn dial(&mut self, pod: usize, node: usize) -> u64 {
        let id = self.add_stream(Some(pod), node);
        let handshake = self.half_of(self.pods[pod].round_trip) * 3;
        self.after(handshake, Event::Connect(id));
        id
    }

    /// As a real node does, one that knows of no leader holds the stream until it does.
    pub(super) fn connect(&mut self, id: u64) {
        let Some(&Stream { pod: Some(pod), dialled, leader: None, .. }) = self.streams.get(&id) else {
            return;
        };
        self.held_streams.remove(&id);
        if self.pods[pod].stream != Some(id) {
            return drop(self.streams.remove(&id));
        }
        let reachable = self.now >= self.pods[pod].cut_until(dialled).max(self.nodes[dialled].frozen_until);
        if reachable && self.nodes[dialled].replica.is_none() {
            return self.push_down(id, None);
        }
        let usable = |leader: &usize| {
            let blocked_until =
                self.network.cut_either_way_until(dialled, *leader).max(self.nodes[*leader].frozen_until);
            reachable && self.now >= blocked_until && self.nodes[*leader].leading_term().is_some()
        };
        match self.nodes[dialled].known_leader(dialled).filter(usable) {
            Some(leader) => {
                if self.pods[pod].relayed || self.now < self.pods[pod].cut_until(leader) {
                    self.note_many("stream relayed", u64::from(leader != dialled));
                } else {
                    self.streams.entry(id).and_modify(|stream| stream.dialled = leader);
                }
                self.hand_to(id, leader);
            }
            None => {
                self.held_streams.insert(id);
                self.after(millis(20), Event::Connect(id));
            }
        }
    }

    /// A node passes them on as soon as it learns of a leader.
    pub(super) fn wake_held_streams(&mut self) {
        for id in self.held_streams.clone() {
            let has_leader = |it: &Stream| {
                let leader = self.nodes[it.dialled].known_leader(it.dialled);
                leader.is_some_and(|leader| self.nodes[leader].leading_term().is_some())
            };
            if self.streams.get(&id).is_some_and(has_leader) {
                self.held_streams.remove(&id);
                let delay = self.one_way();
                self.after(delay, Event::Connect(id));
            }
        }
    }

    pub(super) fn push_up(&mut self, id: u64, message: Option<ToLeader>) {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.leader.is_some()) else { return };
        stream.up.push_back(message);
        let delay = self.delay(id);
        self.after(delay, Event::Pump(id, Direction::ToLeader));
    }

    pub(super) fn send_to_agent(&mut self, id: u64, message: ToAgent) {
        match self.streams.get_mut(&id) {
            Some(stream) if stream.pod.is_none() => stream.received_by_script.push(Ok(message)),
            _ => self.push_down(id, Some(message)),
        }
    }

    pub(super) fn close_from_node(&mut self, id: u64, fault: Fault) {
        match self.streams.get_mut(&id) {
            Some(stream) if stream.pod.is_none() => stream.received_by_script.push(Err(fault)),
            _ => {
                assert!(
                    !matches!(fault, Fault::Invalid(_) | Fault::Exhausted(_)),
                    "an honest agent was told: {fault}"
                );
                self.push_down(id, None);
            }
        }
    }

    /// Both ends learn that it is over, after whatever was already on its way.
    pub(super) fn close_both_ends(&mut self, id: u64) {
        self.push_up(id, None);
        self.push_down(id, None);
    }

    pub(super) fn close_relays_through(&mut self, node: usize) {
        let relayed =
            self.streams_where(|stream| stream.dialled == node && stream.leader.is_some_and(|l| l != node));
        relayed.into_iter().for_each(|id| self.close_both_ends(id));
    }

    /// Only pods' streams.
    pub(super) fn streams_where(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<u64> {
        self.streams
            .iter()
            .filter(|(_, stream)| stream.pod.is_some() && wanted(stream))
            .map(|(id, _)| *id)
            .collect()
    }

    /// Delivers the oldest message that is on its way in one direction.
    pub(super) fn pump(&mut self, id: u64, direction: Direction) {
        let Some(&Stream { pod: Some(pod), dialled, leader, stalled_until, .. }) = self.streams.get(&id)
        else {
            return;
        };
        let leader = leader.unwrap_or(dialled);
        let relay = if leader == dialled { Moment::ZERO } else { self.nodes[dialled].frozen_until };
        let path = self.pods[pod]
            .cut_until(dialled)
            .max(self.network.cut_either_way_until(dialled, leader))
            .max(relay);
        let receiver = match direction {
            Direction::ToLeader => self.nodes[leader].frozen_until,
            Direction::ToAgent => self.pods[pod].frozen_until,
        };
        match path.max(receiver).max(stalled_until[direction as usize]) {
            Moment::NEVER => return,
            until if self.now < until => return self.after_thaw(until, Event::Pump(id, direction)),
            _ => {}
        }

        let stream = self.streams.get_mut(&id).unwrap();
        match direction {
            Direction::ToLeader => match stream.up.pop_front().unwrap() {
                Some(message) => {
                    trace!(self, "pod {pod} -> node {leader}: {message:?}");
                    self.note_many("slot closed", matches!(message, ToLeader::CloseSlot(_)).into());
                    self.note(if message.moves_permits() { "permit message" } else { "upkeep message" });
                    self.drive_node(leader, |replica, now| {
                        replica.handle_stream_message(now, StreamId(id), message)
                    });
                }
                None => {
                    self.drive_node(leader, |replica, now| replica.handle_stream_closed(now, StreamId(id)))
                }
            },
            Direction::ToAgent => {
                let message = stream.down.pop_front().unwrap();
                if self.pods[pod].stream == Some(id) {
                    trace!(self, "pod {pod} <- node {leader}: {message:?}");
                    self.deliver_to_pod(pod, message);
                }
            }
        }
        let spent = |stream: &Stream| stream.up.is_empty() && stream.down.is_empty();
        if self.pods[pod].stream != Some(id) && self.streams.get(&id).is_some_and(spent) {
            self.streams.remove(&id);
        }
    }

    fn add_stream(&mut self, pod: Option<usize>, dialled: usize) -> u64 {
        let (id, (up, down, stalled_until, received_by_script)) = (self.new_id(), Default::default());
        self.streams
            .insert(id, Stream { pod, dialled, leader: None, up, down, stalled_until, received_by_script });
        id
    }

    fn hand_to(&mut self, id: u64, leader: usize) {
        let access = self.streams[&id].pod.map(|pod| self.pods[pod].access.clone()).unwrap_or_default();
        self.streams.entry(id).and_modify(|stream| stream.leader = Some(leader));
        self.drive_node(leader, |replica, now| replica.handle_stream_opened(now, StreamId(id), access));
    }

    fn push_down(&mut self, id: u64, message: Option<ToAgent>) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.down.push_back(message);
        let delay = self.delay(id);
        self.after(delay, Event::Pump(id, Direction::ToAgent));
    }

    fn delay(&mut self, id: u64) -> Duration {
        let stream = &self.streams[&id];
        let is_relayed = stream.leader.is_some_and(|leader| leader != stream.dialled);
        let round_trip = stream.pod.map_or(self.round_trip, |pod| self.pods[pod].round_trip);
        self.half_of(round_trip + if is_relayed { self.round_trip } else { Duration::ZERO })
    }
}
