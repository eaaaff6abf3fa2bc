//! Notices a `run` inside another that could only wait for itself.

use std::{collections::HashSet, net::SocketAddr};

use anyhow::ensure;
use clap::Parser;
use fleetcap_proto::v1::{GetLimitRequest, Limit, limit_service_client::LimitServiceClient};
use tokio::net::lookup_host;

use super::{Args, holder::COMMAND, processes::ancestors_arguments};

pub async fn check(inner: &Args) -> anyhow::Result<()> {
    let (ancestors, mut outer) = (ancestors_arguments().collect::<Vec<_>>(), Vec::new());
    // A holder's arguments have the servers, which may have come from a variable. Its parent's have the rest.
    for pair in ancestors.windows(2) {
        if let ([_, command, servers, ..], [_, wrappers @ ..]) = (&pair[0][..], &pair[1][..])
            && command == COMMAND
            && let Ok(args) = Args::try_parse_from(wrappers)
            && share_a_node(&servers.to_string_lossy(), &inner.server.list()).await
        {
            outer.push(args);
        }
    }
    if outer.is_empty() {
        return Ok(());
    }
    let name = inner.limit.as_str();
    // An agent's credentials do not let it read a limit.
    let Some(own) = read_limit(inner, name).await else {
        if outer.iter().any(|args| args.limit == inner.limit) {
            say!(
                "this is inside another `fleetcap run` on limit \"{name}\"; if that holds all of the cap, this waits for itself"
            );
        }
        return Ok(());
    };
    let mut holdings = Vec::new();
    for args in &outer {
        holdings.extend(read_limit(inner, args.limit.as_str()).await.map(|limit| (args, limit)));
    }
    for name in with_links(&own) {
        let holders = holdings.iter().filter(|(_, its)| with_links(its).any(|taken| taken == name));
        let holders: Vec<_> = holders.map(|(args, _)| *args).collect();
        // A rate's permits come back whether or not their calls have ended.
        if !holders.is_empty()
            && let Some(limit) = read_limit(inner, name).await.filter(|limit| limit.max_rate.is_none())
        {
            check_room(&limit, inner, &holders)?;
        }
    }
    Ok(())
}

fn with_links(limit: &Limit) -> impl Iterator<Item = &String> {
    limit.also.iter().chain([&limit.name])
}

/// `outer` are the runs that hold permits of this limit.
fn check_room(limit: &Limit, inner: &Args, outer: &[&Args]) -> anyhow::Result<()> {
    let name = &limit.name;
    let class = limit.classes.iter().find(|class| class.name == inner.class()).and_then(|class| class.max);
    let key = limit
        .key_overrides
        .get(inner.key())
        .copied()
        .or(limit.per_key_max)
        .filter(|_| !inner.key().is_empty());
    let permits = |args: &Args| if limit.counts_cost() { u64::from(args.cost.max(1)) } else { 1 };
    let held_by = |is_alike: &dyn Fn(&Args) -> bool| {
        outer.iter().copied().filter(|it| is_alike(it)).map(permits).sum::<u64>()
    };
    for (what, cap, held) in [
        ("the limit", limit.max_concurrent, held_by(&|_| true)),
        ("its class", class, held_by(&|outer| outer.class() == inner.class())),
        ("its key", key, held_by(&|outer| outer.key() == inner.key())),
    ] {
        // A cap of 0 is a pause, which may end. A cost that is over the cap by itself is refused as that.
        let too_low = permits(inner)..held + permits(inner);
        ensure!(
            limit.is_observing() || !cap.is_some_and(|cap| too_low.contains(&cap.into())),
            "this would wait for itself: it is inside another `fleetcap run` on limit \"{name}\", which holds all \
             that {what} allows. Run the inner command directly, since it is under a permit already"
        );
    }
    Ok(())
}

async fn read_limit(args: &Args, name: &str) -> Option<Limit> {
    let mut limits = LimitServiceClient::new(args.server.connect().await.ok()?);
    limits.get_limit(GetLimitRequest { name: name.into() }).await.ok()?.into_inner().limit
}

async fn share_a_node(ours: &str, theirs: &str) -> bool {
    let resolve = async |servers: &str| {
        let mut found = HashSet::<SocketAddr>::new();
        for server in servers.split(',') {
            found.extend(lookup_host(server).await.into_iter().flatten());
        }
        found
    };
    ours == theirs || !resolve(ours).await.is_disjoint(&resolve(theirs).await)
}
