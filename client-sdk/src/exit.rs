//! Ends all of a process's clients, for hosts that exit without a shutdown.

use std::{
    sync::{
        Arc, Condvar, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use fleetcap_agent::lock::Mutex;
use fleetcap_fork::Global;

use crate::{Client, connection::Connection};

/// For running calls to end, and for the leader to confirm that the leases have.
const EXIT_WAIT: Duration = Duration::from_secs(2);

static CLIENTS: Global<Clients> = Global::new();

#[derive(Default)]
struct Clients {
    state: Mutex<State>,
    link_ended: Condvar,
    has_exited: AtomicBool,
}

#[derive(Default)]
struct State {
    connections: Vec<Weak<Connection>>,
    /// A link outlives its client while it shuts down.
    running_links: usize,
    is_exiting: bool,
}

/// Stops admitting calls, and waits up to two seconds for every lease to be closed.
///
/// It uses no thread-local value, since an exit handler may run after those are gone.
pub fn exit() {
    let clients = CLIENTS.get();
    let mut state = clients.state.lock();
    state.is_exiting = true;
    state.connections.iter().filter_map(Weak::upgrade).for_each(|connection| connection.stop_admitting());
    if !has_exited() {
        drop(clients.link_ended.wait_timeout_while(state, EXIT_WAIT, |state| state.running_links > 0));
        clients.has_exited.store(true, Relaxed);
    }
}

/// [`Client::shutdown`], except after an exit, when it would wait for permits that never come back.
pub async fn shut_down(client: Client) {
    if !has_exited() {
        client.shutdown().await;
    }
}

/// From then on a host may collect a permit whose thread is frozen in its call, so none must be given back.
#[inline]
pub fn has_exited() -> bool {
    CLIENTS.get().has_exited.load(Relaxed)
}

pub fn register(connection: &Arc<Connection>) {
    let mut state = CLIENTS.get().state.lock();
    state.connections.retain(|connection| connection.strong_count() > 0);
    state.connections.push(Arc::downgrade(connection));
    if state.is_exiting {
        connection.stop_admitting();
    }
}

/// [`exit`] waits until it is dropped.
pub struct RunningLink(&'static Clients);

impl RunningLink {
    pub fn new() -> Self {
        let clients = CLIENTS.get();
        clients.state.lock().running_links += 1;
        Self(clients)
    }
}

impl Drop for RunningLink {
    fn drop(&mut self) {
        self.0.state.lock().running_links -= 1;
        self.0.link_ended.notify_all();
    }
}
