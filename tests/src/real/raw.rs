//! A vendor that answers with given bytes, and keeps the bytes that it hears.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

/// Ends an answer after which the vendor closes the connection.
pub const CLOSE: &str = "<close>";

pub struct RawVendor {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _serving: JoinSet<()>,
}

#[derive(Default)]
struct State {
    request_end: Vec<u8>,
    answer: Vec<u8>,
    heard: Vec<u8>,
    connections: u32,
    closed: u32,
}

impl RawVendor {
    pub async fn start() -> Self {
        let (listener, state) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<State>>::default());
        let (address, shared, mut serving) = (listener.local_addr().unwrap(), state.clone(), JoinSet::new());
        serving.spawn(async move {
            loop {
                let ((mut socket, _), state) = (listener.accept().await.unwrap(), shared.clone());
                state.lock().unwrap().connections += 1;
                tokio::spawn(async move {
                    let mut buffer = vec![0; 64 * 1024];
                    while let Ok(bytes @ 1..) = socket.read(&mut buffer).await {
                        let answer = state.lock().unwrap().hear(&buffer[..bytes]);
                        let last = answer.strip_suffix(CLOSE.as_bytes());
                        if socket.write_all(last.unwrap_or(&answer)).await.is_err() || last.is_some() {
                            break;
                        }
                    }
                    drop(socket);
                    state.lock().unwrap().closed += 1;
                });
            }
        });
        Self { address, state, _serving: serving }
    }

    /// Forgets what it has heard, and answers each time that it hears `request_end`.
    pub fn expect(&self, request_end: &str, answer: impl AsRef<[u8]>) {
        let mut state = self.state.lock().unwrap();
        (state.request_end, state.answer, state.heard) =
            (request_end.into(), answer.as_ref().into(), Vec::new());
    }

    pub fn heard(&self) -> Vec<u8> {
        self.state.lock().unwrap().heard.clone()
    }

    pub fn connections(&self) -> u32 {
        self.state.lock().unwrap().connections
    }

    /// By either side.
    pub fn closed(&self) -> u32 {
        self.state.lock().unwrap().closed
    }
}

impl State {
    fn hear(&mut self, bytes: &[u8]) -> Vec<u8> {
        let from = self.heard.len().saturating_sub(self.request_end.len().saturating_sub(1));
        self.heard.extend(bytes);
        let ends =
            self.heard[from..].windows(self.request_end.len().max(1)).filter(|end| *end == self.request_end);
        self.answer.repeat(ends.count())
    }
}
