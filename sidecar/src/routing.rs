//! Maps a caller's target to a route and the upstream's path, and an upstream's URL back to a target.

use std::net::SocketAddr;

use anyhow::Context;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::{HeaderValue, uri::Scheme};
use ring::hmac;
use uuid::Uuid;

use crate::{
    config::{self, Target},
    replies::{self, Problem},
    urls::{Origin, after_segments, climbs, join, split_at_any, split_path},
};

/// Begins a detour, which leads to a path that the upstream has named and no route covers. A signature follows, so
/// that a caller cannot leave its route for any other path.
const DETOUR: &str = "/.fleetcap-link";

/// One listener's routes.
pub struct Table {
    pub entries: Vec<Entry>,
    detour_key: hmac::Key,
}

pub struct Entry {
    pub prefix: String,
    /// `None` for the permit API.
    pub remote: Option<Remote>,
}

pub struct Remote {
    pub origin: Origin,
    pub host: HeaderValue,
    pub rewrites_urls: bool,
    /// The upstream's path that the prefix stands for.
    pub path: String,
    /// The path in the upstream's URL. Only a detour leads outside it.
    pub base_path: String,
}

#[derive(Debug)]
pub struct Found {
    /// A place in the table.
    pub route: usize,
    /// For the upstream. For the permit API, what follows the prefix.
    pub target: Bytes,
    /// What the caller asked for, if it took the sidecar for its HTTP proxy.
    pub proxied: Option<Origin>,
}

impl Entry {
    pub fn new(route: &config::Route) -> anyhow::Result<Self> {
        let remote = match &route.target {
            Target::Permits => None,
            Target::Upstream(upstream) => {
                let authority = upstream.url.authority().context("it has no host")?;
                let base_path = upstream.url.path().trim_end_matches('/');
                Some(Remote {
                    origin: Origin::new(upstream.url.scheme() == Some(&Scheme::HTTPS), authority),
                    host: authority.as_str().try_into()?,
                    rewrites_urls: upstream.rewrite_urls,
                    path: format!("{base_path}{}", if upstream.strip_prefix { "" } else { &route.prefix }),
                    base_path: base_path.into(),
                })
            }
        };
        Ok(Self { prefix: route.prefix.clone(), remote })
    }
}

impl Table {
    pub fn new(entries: Vec<Entry>) -> Self {
        Self { entries, detour_key: hmac::Key::new(hmac::HMAC_SHA256, Uuid::new_v4().as_bytes()) }
    }

    /// `local` is the address that the caller connected to.
    pub fn find(&self, target: &Bytes, local: SocketAddr) -> Result<Found, Problem> {
        // No server is meant to see a fragment, and some would read a path on past it.
        let target = target.slice(..memchr::memchr(b'#', target).unwrap_or(target.len()));
        let found = match Origin::split(&target) {
            None => self.by_path(target),
            // A client may have the sidecar as both its base URL and its proxy.
            Some((asked, rest)) if asked.port() == local.port() && self.serving(&asked).next().is_none() => {
                self.by_path(join("", rest).into())
            }
            Some((asked, rest)) => self.by_host(asked, join("", rest).into()),
        }?;
        match !self.keeps_paths() && climbs(split_path(&found.target).0) {
            true => Err(replies::DOT_SEGMENT),
            false => Ok(found),
        }
    }

    /// Whether every path goes to one route, as it is.
    pub fn keeps_paths(&self) -> bool {
        let is_whole = |entry: &Entry| {
            entry.prefix.is_empty() && entry.remote.as_ref().is_none_or(|it| it.path.is_empty())
        };
        self.entries.iter().all(is_whole)
    }

    /// The target at which a caller reaches `target` of `origin`: through `call`'s route, unless another fits better.
    pub fn way_to(&self, call: &Found, origin: &Origin, target: &[u8]) -> Option<Vec<u8>> {
        let mut candidates: Vec<_> = self.serving(origin).collect();
        candidates.sort_by_key(|(route, _)| *route != call.route);
        let route = candidates.first()?.0;
        if call.proxied.is_some() {
            let is_covered =
                candidates.iter().any(|(_, remote)| after_segments(target, &remote.base_path).is_some());
            return Some(if is_covered { target.into() } else { self.detour(route, target) });
        }
        let direct = candidates.iter().filter_map(|(route, remote)| {
            Some(join(&self.entries[*route].prefix, after_segments(target, &remote.path)?))
        });
        // A longer prefix may take the path for another upstream.
        let leads_there = |way: &Vec<u8>| {
            let found = self.by_path(Bytes::copy_from_slice(way));
            found.is_ok_and(|found| {
                found.target == target && candidates.iter().any(|(route, _)| *route == found.route)
            })
        };
        Some(
            { direct }
                .find(leads_there)
                .unwrap_or_else(|| join(&self.entries[route].prefix, &self.detour(route, target))),
        )
    }

    fn by_path(&self, target: Bytes) -> Result<Found, Problem> {
        let fits = self.entries.iter().enumerate();
        let fits =
            fits.filter_map(|(route, entry)| Some((route, entry, after_segments(&target, &entry.prefix)?)));
        let (route, entry, rest) =
            fits.max_by_key(|(_, entry, _)| entry.prefix.len()).ok_or(replies::NO_ROUTE)?;
        let target = match &entry.remote {
            None => target.slice_ref(rest),
            Some(_) if after_segments(rest, DETOUR).is_some() => {
                target.slice_ref(self.follow_detour(route, rest).ok_or(replies::BAD_DETOUR)?)
            }
            Some(remote) if remote.path == entry.prefix && target.starts_with(b"/") => target,
            Some(remote) => join(&remote.path, rest).into(),
        };
        Ok(Found { route, target, proxied: None })
    }

    fn by_host(&self, asked: Origin, target: Bytes) -> Result<Found, Problem> {
        // A caller that asks for `http://` need not know the upstream's port.
        let any_port = !asked.secure && asked.has_usual_port() && self.serving(&asked).next().is_none();
        let fits = |origin| asked.means(origin) || any_port && asked.has_host_of(origin);
        let mut candidates = self.remotes().filter(|(_, remote)| fits(&remote.origin)).peekable();
        candidates.peek().ok_or(replies::NO_HOST)?;
        let (route, target) = if after_segments(&target, DETOUR).is_some() {
            let follow = |(route, _)| Some((route, target.slice_ref(self.follow_detour(route, &target)?)));
            candidates.find_map(follow).ok_or(replies::BAD_DETOUR)?
        } else {
            let allowed =
                candidates.filter(|(_, remote)| after_segments(&target, &remote.base_path).is_some());
            let covered = |remote: &Remote| after_segments(&target, &remote.path).map(|_| remote.path.len());
            let best = allowed.min_by_key(|(_, remote)| std::cmp::Reverse(covered(remote)));
            (best.ok_or(replies::OUTSIDE_ROUTE)?.0, target)
        };
        Ok(Found { route, target, proxied: Some(asked) })
    }

    fn detour(&self, route: usize, target: &[u8]) -> Vec<u8> {
        let signature =
            BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&self.detour_key, &signed_part(route, target)));
        [DETOUR.as_bytes(), b"/", signature.as_bytes(), target].concat()
    }

    fn follow_detour<'a>(&self, route: usize, detour: &'a [u8]) -> Option<&'a [u8]> {
        let (signature, target) = split_at_any(after_segments(detour, DETOUR)?.get(1..)?, b"/");
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?;
        hmac::verify(&self.detour_key, &signed_part(route, target), &signature).ok().map(|()| target)
    }

    fn serving(&self, origin: &Origin) -> impl Iterator<Item = (usize, &Remote)> {
        self.remotes().filter(move |(_, remote)| origin.means(&remote.origin))
    }

    fn remotes(&self) -> impl Iterator<Item = (usize, &Remote)> {
        self.entries.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.remote.as_ref()?)))
    }
}

/// Clients encode a path in their own ways, and may add to the query.
fn signed_part(route: usize, target: &[u8]) -> Vec<u8> {
    route.to_be_bytes().into_iter().chain(percent_encoding::percent_decode(split_path(target).0)).collect()
}
