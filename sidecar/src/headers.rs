//! Which headers belong to one hop, and which pass.

use http::{
    HeaderMap, HeaderName, HeaderValue, Version,
    header::{CONNECTION, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};

pub static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// The protocol that a request asks to switch to. Java's client offers h2c unasked, and that concerns only this hop.
fn wanted_upgrade(head: &Parts) -> Option<HeaderValue> {
    let protocol = head.headers.get(UPGRADE).filter(|_| head.version == Version::HTTP_11)?;
    (lists(&head.headers, &CONNECTION, "upgrade") && !lists(&head.headers, &UPGRADE, "h2c"))
        .then(|| protocol.clone())
}

/// Leaves what the upstream is to get, apart from `Host`.
pub fn prepare_request(head: &mut Parts) {
    head.headers.remove(HOST);
    // HTTP/2 splits the cookie header into crumbs, and HTTP/1.1 allows only one.
    if head.version == Version::HTTP_2
        && let Some(cookies) = joined(&head.headers, &COOKIE, "; ")
    {
        head.headers.insert(COOKIE, cookies);
    }
    if !head.headers.keys().any(is_hop_by_hop) {
        return;
    }
    let upgrade = wanted_upgrade(head);
    let headers = &mut head.headers;
    let takes_trailers = lists(headers, &TE, "trailers");
    // Chunks are undone and made anew. Any coding inside them stays on the body, and so must stay in the header.
    let codings =
        words(headers, &TRANSFER_ENCODING).nth(1).and_then(|_| joined(headers, &TRANSFER_ENCODING, ", "));
    remove_hop_by_hop(headers, upgrade);
    headers.extend(codings.map(|codings| (TRANSFER_ENCODING, codings)));
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// `upgrade` is put back, for a request that asks to switch protocols or a response that does.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    let named = words(headers, &CONNECTION).filter(|word| !word.eq_ignore_ascii_case(b"keep-alive"));
    let named = named.filter_map(|name| HeaderName::from_bytes(name).ok());
    let doomed: Vec<_> = headers.keys().filter(|name| is_hop_by_hop(name)).cloned().chain(named).collect();
    doomed.into_iter().for_each(|name| drop(headers.remove(name)));
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// The items of a header that is a list.
pub fn words<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lists = headers.get_all(name).into_iter();
    lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

pub fn lists(headers: &HeaderMap, name: &HeaderName, word: &str) -> bool {
    words(headers, name).any(|listed| listed.eq_ignore_ascii_case(word.as_bytes()))
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

fn joined(headers: &HeaderMap, name: &HeaderName, separator: &str) -> Option<HeaderValue> {
    let values: Vec<_> = headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
    HeaderValue::from_bytes(&values.join(separator.as_bytes())).ok().filter(|_| !values.is_empty())
}
