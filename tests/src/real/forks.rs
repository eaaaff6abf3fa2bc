//! A pod that forks. It panics if it or a child sees anything wrong.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use fleetcap_sdk::{Bulkhead, Client, Permit, Reason};
use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};

use super::{LIMIT, TIMEOUT};

pub const SUBCOMMAND: &str = "test-forks";

#[derive(clap::Parser)]
pub struct Args {
    server: String,
    vendor: SocketAddr,
    /// Fork so many times while other threads use the SDK. With 0, fork once while holding all of a cap of 3.
    busy_forks: u32,
}

pub fn run(args: Args) {
    let client = Client::new(&args.server).unwrap();
    let bulkhead = client.bulkhead(LIMIT).with_queue(100, TIMEOUT);
    match args.busy_forks {
        0 => fork_with_permits(&client, &bulkhead, args.vendor),
        forks => fork_while_busy(&client, &bulkhead, args.vendor, forks),
    }
    pollster::block_on(client.shutdown());
}

fn fork_with_permits(client: &Client, bulkhead: &Bulkhead, vendor: SocketAddr) {
    let mut permits: Vec<_> = (0..3).map(|_| bulkhead.acquire_blocking().unwrap()).collect();
    let _calls = [(); 2].map(|()| begin_call(vendor, TIMEOUT));
    // The child inherits an idle permit too.
    permits.pop();
    let fill_the_cap = |wait| {
        let permit = bulkhead.acquire_blocking().unwrap();
        let refusal = bulkhead.clone().with_max_wait(wait).acquire_blocking().unwrap_err();
        assert!(refusal.reason() == Reason::WaitTimeout && !permit.is_lost(), "{refusal}");
        call(vendor);
    };
    in_child(|| {
        assert!(permits.iter().all(Permit::is_lost));
        permits.clear();
        fill_the_cap(Duration::from_millis(300));
        assert!(client.metrics().contains("fleetcap_admitted_total{limit=\"vendor\"} 1\n"));
        in_child(|| {
            fill_the_cap(Duration::from_millis(10));
            pollster::block_on(client.shutdown());
        });
        pollster::block_on(client.shutdown());
    });
    assert!(permits.len() == 2 && !permits.iter().any(Permit::is_lost));
    fill_the_cap(Duration::from_millis(10));
}

fn fork_while_busy(client: &Client, bulkhead: &Bulkhead, vendor: SocketAddr, forks: u32) {
    let (keyed, threads) = (bulkhead.clone().with_key("kept"), bulkhead.thread_pool(1).unwrap());
    let call_on = |bulkhead: &Bulkhead| {
        let _permit = bulkhead.acquire_blocking().unwrap();
        call(vendor);
    };
    let uses: [&(dyn Fn() + Sync); 5] = [
        &|| call_on(bulkhead),
        &|| call_on(&keyed),
        &|| threads.run_blocking(move |_| call(vendor)).unwrap(),
        &|| drop(client.bulkhead(LIMIT).with_key(fastrand::u8(..).to_string())),
        &|| drop((client.metrics(), client.is_started())),
    ];
    let (is_done, all_started) = (AtomicBool::new(false), std::sync::Barrier::new(uses.len() + 1));
    std::thread::scope(|scope| {
        for each in &uses {
            scope.spawn(|| {
                each();
                all_started.wait();
                while !is_done.load(Relaxed) {
                    each();
                }
            });
        }
        all_started.wait();
        for _ in 0..forks {
            in_child(|| {
                uses.iter().for_each(|each| each());
                pollster::block_on(client.shutdown());
            });
        }
        is_done.store(true, Relaxed);
    });
}

/// It ends the process if the child fails.
fn in_child(work: impl FnOnce()) {
    let child = fleetcap_fork::fork(|| {
        // One that hangs must not outlive its test.
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        work();
        0
    });
    let (_, status) = waitpid(Pid::from_raw(child.unwrap()), WaitOptions::empty()).unwrap().unwrap();
    if status.exit_status() != Some(0) {
        eprintln!("a child ended with {status:?}");
        std::process::exit(1);
    }
}

fn begin_call(vendor: SocketAddr, length: Duration) -> TcpStream {
    let mut socket = TcpStream::connect(vendor).unwrap();
    socket.write_all(format!("{} pod\n", length.as_millis()).as_bytes()).unwrap();
    socket
}

fn call(vendor: SocketAddr) {
    begin_call(vendor, Duration::from_millis(5)).read_exact(&mut [0]).unwrap();
}
