//! A TCP relay on loopback that delays each direction, without slowing its throughput.

use std::time::Duration;

use fleetcap_transport::Address;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

pub struct SlowLink {
    pub port: u16,
    _accepting: JoinSet<()>,
}

impl SlowLink {
    pub async fn start(target: &Address, round_trip: Duration) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), target.clone());
        let (port, mut accepting) = (listener.local_addr().unwrap().port(), JoinSet::new());
        accepting.spawn(async move {
            loop {
                let ((near, _), target) = (listener.accept().await.unwrap(), target.clone());
                tokio::spawn(async move {
                    sleep(round_trip / 2).await;
                    let far = TcpStream::connect(target.as_str()).await?;
                    near.set_nodelay(true).and(far.set_nodelay(true))?;
                    let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
                    tokio::join!(
                        delay(from_near, to_far, round_trip / 2),
                        delay(from_far, to_near, round_trip / 2)
                    );
                    std::io::Result::Ok(())
                });
            }
        });
        Self { port, _accepting: accepting }
    }
}

/// A close is delayed like data.
async fn delay(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, time: Duration) {
    let (sender, mut in_flight) = mpsc::channel(1_024);
    let read = async move {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let bytes = from.read(&mut buffer).await.unwrap_or(0);
            if sender.send((Instant::now() + time, buffer[..bytes].to_vec())).await.is_err() || bytes == 0 {
                break;
            }
        }
    };
    let write = async move {
        while let Some((due, data)) = in_flight.recv().await {
            sleep_until(due).await;
            // What reaches a closed socket is lost, and the sender hears of the close from the other direction.
            let _ = to.write_all(&data).await;
        }
    };
    tokio::join!(read, write);
}
