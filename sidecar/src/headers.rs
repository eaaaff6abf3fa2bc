//! Which headers belong to one hop, and which pass.

use http::{
    HeaderMap, HeaderName, HeaderValue, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
        TRANSFER_ENCODING, UPGRADE,
    },
    request::Parts,
};

static HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// Not gRPC-Web, which needs neither HTTP/2 nor trailers.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype =
        headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// The protocol that a request asks to switch to. Java's client offers h2c unasked, and that concerns only this hop.
pub fn wanted_upgrade(head: &Parts) -> Option<HeaderValue> {
    let protocol = head.headers.get(UPGRADE).filter(|_| head.version == Version::HTTP_11)?;
    (lists(&head.headers, &CONNECTION, "upgrade") && !lists(&head.headers, &UPGRADE, "h2c"))
        .then(|| protocol.clone())
}

pub fn prepare_request(head: &mut Parts, upgrade: Option<HeaderValue>, unknown_length: bool) {
    let takes_trailers = lists(&head.headers, &TE, "trailers");
    let codings = head.headers.get(TRANSFER_ENCODING).cloned();
    let headers = &mut head.headers;
    remove_hop_by_hop(headers, upgrade);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    // Without this hyper would send a GET with no body at all. Over HTTP/2 it takes the header out again.
    if unknown_length {
        headers.remove(CONTENT_LENGTH);
        headers.insert(TRANSFER_ENCODING, codings.unwrap_or(HeaderValue::from_static("chunked")));
    }
    // HTTP/2 splits the cookie header into crumbs, and HTTP/1.1 allows only one.
    if head.version == Version::HTTP_2 && headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}

/// `upgrade` is put back, for a request that asks to switch protocols or a response that does.
pub fn remove_hop_by_hop(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    let named = words(headers, &CONNECTION).filter(|word| !word.eq_ignore_ascii_case("keep-alive"));
    let named = named.filter_map(|name| name.parse::<HeaderName>().ok());
    let doomed: Vec<_> =
        headers.keys().filter(|name| HOP_BY_HOP.contains(name)).cloned().chain(named).collect();
    doomed.into_iter().for_each(|name| drop(headers.remove(name)));
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

fn words<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

fn lists(headers: &HeaderMap, name: &HeaderName, word: &str) -> bool {
    words(headers, name).any(|listed| listed.eq_ignore_ascii_case(word))
}
