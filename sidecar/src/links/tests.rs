use bytes::Bytes;

use super::*;
use crate::routing::{Entry, Remote};

const VENDOR: &str = "https://vendor.test";

/// Each route is a prefix, and the URL that it stands for.
fn table(routes: &[(&str, &str)]) -> Table {
    let entry = |(prefix, url): &(&str, &str)| {
        let (origin, path) = Origin::split(url.as_bytes()).unwrap();
        let (host, path) = (HeaderValue::from_static("unused"), String::from_utf8(path.into()).unwrap());
        let remote = Remote { origin, host, rewrites_urls: true, base_path: path.clone(), path };
        Entry { prefix: prefix.to_string(), remote: Some(remote) }
    };
    Table::new(routes.iter().map(entry).collect())
}

/// The route's place and the upstream's target, or the sidecar's word for the problem.
fn find(table: &Table, target: &str) -> Result<Found, HeaderValue> {
    let found = table.find(&Bytes::copy_from_slice(target.as_bytes()), ([127, 0, 0, 1], 7402).into());
    found.map_err(|problem| problem.respond(false).headers()["fleetcap-error"].clone())
}

fn rewrite(table: &Table, asked: &str, name: &'static str, value: &str) -> Option<String> {
    let (call, own_origin) = (&find(table, asked).unwrap(), &|| "http://pod".into());
    let upstream = &table.entries[call.route].remote.as_ref().unwrap().origin;
    let mut headers = HeaderMap::from_iter([(HeaderName::from_static(name), value.try_into().unwrap())]);
    Rewriter { table, call, upstream, own_origin }.rewrite(&mut headers);
    headers.get(name).map(|value| value.to_str().unwrap().into())
}

#[test]
fn a_location_in_any_form_leads_back_through_the_route_that_covers_it() {
    let routes = [
        ("/p", "https://vendor.test/v2"),
        ("/p/x", "https://other.test"),
        ("/files", "https://vendor.test/f"),
    ];
    for (location, expected) in [
        ("https://vendor.test/v2/a?b=%2F'#c", "http://pod/p/a?b=%2F'#c"),
        ("HTTPS://Vendor.Test.:443/v2", "http://pod/p"),
        ("http://vendor.test/v2?a", "http://pod/p?a"),
        ("//vendor.test/v2/a", "http://pod/p/a"),
        ("/v2/parcels/", "/p/parcels/"),
        ("next", "/p/dir/next"),
        ("../../f/1?a=../b", "/files/1?a=../b"),
        ("https://vendor.test/v2/dir/../a", "http://pod/p/a"),
        ("https://other.test/a", "http://pod/p/x/a"),
        ("https://a:b@vendor.test/v2/a", "http://a:b@pod/p/a"),
        ("?page=2", "?page=2"),
        ("https://vendor.test:8443/v2", "https://vendor.test:8443/v2"),
        ("https://vendor.test.example/v2", "https://vendor.test.example/v2"),
        ("https://vendor.test@example.test/v2", "https://vendor.test@example.test/v2"),
        ("mailto:a@vendor.test", "mailto:a@vendor.test"),
    ] {
        assert_eq!(rewrite(&table(&routes), "/p/dir/page", "location", location).unwrap(), expected);
    }
}

#[test]
fn other_headers_that_clients_follow_are_rewritten_and_the_rest_are_not() {
    for (name, value, expected) in [
        (
            "link",
            r#"<V/a,b>; rel="next", </c>; title="\"<V/d>""#,
            Some(r#"<http://pod/p/a,b>; rel="next", </p/c>; title="\"<V/d>""#),
        ),
        ("link", "<unclosed", Some("</p/unclosed")),
        ("refresh", "5; URL = 'V/a'", Some("5; URL = 'http://pod/p/a'")),
        ("refresh", "0;/a", Some("0;/p/a")),
        ("refresh", "5", Some("5")),
        ("content-location", "/a", Some("/p/a")),
        ("operation-location", "V/a", Some("http://pod/p/a")),
        ("x-next-page", "V/a", Some("http://pod/p/a")),
        ("x-amz-meta-url", "V/a", Some("V/a")),
        ("x-issuer", "V", Some("V")),
        ("x-path", "/a", Some("/a")),
        ("access-control-allow-origin", "V", Some("V")),
        ("alt-svc", "h3=\":443\"", None),
    ] {
        let rewritten = rewrite(&table(&[("/p", VENDOR)]), "/p/", name, &value.replace('V', VENDOR));
        assert_eq!(rewritten, expected.map(|expected| expected.replace('V', VENDOR)));
    }
}

#[test]
fn a_caller_that_uses_the_sidecar_as_its_proxy_is_led_to_plain_http() {
    let table = table(&[("/p", "https://vendor.test/v2"), ("/o", "https://other.test:8443")]);
    for (location, expected) in [
        ("https://vendor.test/v2/a?b", "http://vendor.test/v2/a?b"),
        ("https://other.test:8443/a", "http://other.test:8443/a"),
        ("https://unknown.test/a", "https://unknown.test/a"),
        ("/v2/a", "/v2/a"),
    ] {
        assert_eq!(rewrite(&table, "http://vendor.test/v2/x", "location", location).unwrap(), expected);
    }
}

#[test]
fn a_target_finds_the_route_that_covers_it_by_whatever_way_it_comes() {
    let routes = [
        ("/chat", "https://vendor.test/v1/chat"),
        ("/embed", "https://vendor.test/v1/embed"),
        ("/bank", "https://bank.test/pay"),
    ];
    for (target, expected) in [
        ("/embed/a?b#c", Ok((1, "/v1/embed/a?b"))),
        ("http://vendor.test/v1/embed/a", Ok((1, "/v1/embed/a"))),
        ("http://pod:secret@vendor.test/v1/chat?a", Ok((0, "/v1/chat?a"))),
        ("http://sidecar:7402/chat", Ok((0, "/v1/chat"))),
        ("http://bank.test/pay/1", Ok((2, "/pay/1"))),
        ("http://bank.test/admin", Err("no_route")),
        ("http://bank.test/pay/%2e%2E/admin", Err("bad_path")),
        ("/bank/..;/admin", Err("bad_path")),
        ("http://vendor.test:8080/v1/chat", Err("no_route")),
        ("ftp://vendor.test/v1/chat", Err("no_route")),
    ] {
        let found = find(&table(&routes), target).map(|found| (found.route, found.target));
        assert_eq!(
            found,
            expected.map(|(route, target)| (route, target.into())).map_err(HeaderValue::from_static),
            "{target}"
        );
    }
}

#[test]
fn a_path_that_no_route_covers_is_reached_only_if_the_upstream_named_it() {
    let table = table(&[("/p", "https://vendor.test/v2"), ("/p/x", "https://other.test")]);
    for (asked, path) in [("/p", "/v20"), ("/p", "/"), ("/p", "/v2/x/1"), ("http://vendor.test/v2", "/login")]
    {
        let link = rewrite(&table, asked, "location", &format!("{VENDOR}{path}?a"))
            .unwrap()
            .replace("http://pod", "");
        let found = find(&table, &format!("{link}&b")).unwrap();
        assert_eq!((found.route, found.target), (0, format!("{path}?a&b").into()));
        assert_eq!(find(&table, &link.replace("?a", "admin")).unwrap_err(), "no_route");
    }
}
