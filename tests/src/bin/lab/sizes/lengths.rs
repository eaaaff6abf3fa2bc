//! Finds the largest of each kind of input that is accepted.

use std::fs;

use fleetcap_proto::v1::{lease_service_client::LeaseServiceClient, *};
use fleetcap_tests::real::*;
use prost::Message;
use tonic::Code;

/// By bisection, below `too_large`.
async fn largest(mut too_large: usize, mut is_accepted: impl AsyncFnMut(usize) -> bool) -> usize {
    let mut accepted = 0;
    while too_large - accepted > 1 {
        let middle = accepted.midpoint(too_large);
        *(if is_accepted(middle).await { &mut accepted } else { &mut too_large }) = middle;
    }
    accepted
}

pub async fn request(fleet: &mut Fleet) -> String {
    let (mut service, of) = (fleet.limits().await, |bytes| GetLimitRequest { name: "x".repeat(bytes) });
    let is_read = async |bytes| service.get_limit(of(bytes)).await.unwrap_err().code() != Code::OutOfRange;
    format!("{} bytes", of(largest(1 << 20, is_read).await).encoded_len())
}

pub async fn agents_message(fleet: &mut Fleet) -> String {
    let node = &fleet.cluster.nodes[fleet.cluster.leader().await.unwrap()];
    let of = |bytes| HoldRequest { message: Some(ToLeader::Open(Open { limit: "x".repeat(bytes) })) };
    let is_read = async |bytes| {
        let requests = tokio_stream::StreamExt::chain(tokio_stream::once(of(bytes)), tokio_stream::pending());
        let mut responses = LeaseServiceClient::new(channel(&node.grpc)).hold(requests).await.unwrap();
        loop {
            if let Err(status) = responses.get_mut().message().await {
                return status.code() != Code::OutOfRange;
            }
        }
    };
    format!("{} bytes", of(largest(4 << 20, is_read).await).encoded_len())
}

pub async fn limits_file(fleet: &mut Fleet) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let is_accepted = async |bytes: usize| {
        let limits = "limits: [{name: a, max_concurrent: 1}]\n";
        fs::write(&file, limits.to_owned() + &"#".repeat(bytes - limits.len())).unwrap();
        fleet.cli(&["apply", "-f", file.path().to_str().unwrap()]).await.status.success()
    };
    format!("{} bytes", largest(16 << 20, is_accepted).await)
}

pub async fn apply_request(fleet: &mut Fleet) -> String {
    let mut service = fleet.limits().await.max_decoding_message_size(usize::MAX);
    let limit =
        |n| SetLimitRequest { name: format!("{n:063}"), max_concurrent: Some(1), ..Default::default() };
    let of = |count, dry_run| ApplyLimitsRequest {
        limits: (0..count).map(limit).collect(),
        dry_run,
        prune: false,
    };
    let count = largest(100_000, async |count| service.apply_limits(of(count, true)).await.is_ok()).await;
    service.apply_limits(of(count, false)).await.unwrap();
    format!("{} bytes, with {count} limits", of(count, false).encoded_len())
}

pub async fn temporary_change(fleet: &mut Fleet) -> String {
    let mut service = fleet.limits().await;
    let is_accepted = async |length| {
        let request = SetLimitRequest { name: LIMIT.into(), max_concurrent: Some(60), ..Default::default() };
        service.set_limit(SetLimitRequest { revert_after: seconds(length as i64), ..request }).await.is_ok()
    };
    format!("{} days", largest(1 << 25, is_accepted).await as f64 / 86_400.0)
}

pub async fn callers(_: &mut Fleet) -> String {
    let dir = tempfile::tempdir().unwrap();
    let starts = async |count| {
        let caller = |n: usize| {
            fs::write(dir.path().join(n.to_string()), format!("{n:032}")).unwrap();
            format!("  - {{name: c{n}, role: viewer, token_file: '{n}'}}\n")
        };
        let (file, mut cluster) =
            (dir.path().join("callers.yaml"), Cluster::plan(&crate::program(), 1).unwrap());
        fs::write(&file, format!("callers:\n{}", (0..count).map(caller).collect::<String>())).unwrap();
        let node = &mut cluster.nodes[0];
        node.flags = vec![format!("--auth-file={}", file.display())];
        node.start().unwrap();
        let http = node.http.clone();
        let ready = wait_for("it", async || http_get(&http, "/readyz").await.filter(|it| it.0 == 200));
        tokio::select! {
            _ = ready => true,
            _ = node.process.as_mut().unwrap().wait() => false,
        }
    };
    largest(2_048, starts).await.to_string()
}

pub async fn overrides(fleet: &mut Fleet) -> String {
    let mut service = fleet.limits().await;
    let of = |keys: usize| SetLimitRequest {
        name: LIMIT.into(),
        key_overrides: (0..keys).map(|key| (key.to_string(), 1)).collect(),
        ..Default::default()
    };
    let keys = largest(5_000, async |keys| service.set_limit(of(keys)).await.is_ok()).await;
    format!("{keys} keys, in a request of {} bytes", of(keys).encoded_len())
}
