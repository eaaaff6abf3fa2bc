//! Routes from a file, and mistakes in it.

use std::{fs, time::Duration};

use fleetcap_tests::real::{sidecar::Sidecar, slow_link::SlowLink, web::*, *};

use crate::{FLEETCAP, read_until, send_raw, text, transparency::mirror, verdict};

async fn check(config: impl AsRef<[u8]>) -> Result<String, String> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("agent.yaml"), config).unwrap();
    let mut command = Process::command(FLEETCAP.as_ref());
    let output = command
        .current_dir(&dir)
        .args(["agent", "--check", "--config", "agent.yaml"])
        .output()
        .await
        .unwrap();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[tokio::test]
async fn each_route_has_its_own_upstream_class_and_key() {
    let (fleet, vendor, dir) =
        (Fleet::start(FLEETCAP, 1).await, WebVendor::default(), tempfile::tempdir().unwrap());
    let set = "limit set vendor --max-concurrent 9 --per-key-max 1 --classes paused:max=0";
    assert!(fleet.cli(&set.split(' ').collect::<Vec<_>>()).await.status.success());
    let (mirror, server, address) =
        (WebServer::start(mirror()).await, WebServer::start(vendor.routes()).await, free_address());
    let (mirror, server, path) = (mirror.url(""), server.url(""), dir.path().join("agent.yaml"));
    let config = format!(
        "routes:
  - &shared {{listen: '{address}', limit: vendor, prefix: /a, upstream: '{mirror}', max_wait: 60s}}
  - {{<<: *shared, prefix: /a/b/, upstream: '{mirror}/base', strip_prefix: true}}
  - {{<<: *shared, prefix: /paused, class: paused, max_wait: 0s}}
  - {{<<: *shared, prefix: /keyed, upstream: '{server}', strip_prefix: true, key_header: X-Tenant, max_wait: 2s}}
  - {{<<: *shared, prefix: /plain, upstream: '{server}', strip_prefix: true}}
"
    );
    fs::write(&path, config).unwrap();
    let sidecar = Sidecar::start_at(
        &fleet.program,
        &fleet.cluster.servers(),
        address,
        &format!("--config {}", path.display()),
    );
    sidecar.until_probe("/readyz", 200).await;

    for (path, seen) in [("/a/bc?q", "GET /a/bc?q "), ("/a/b/c?q", "GET /base/c?q "), ("/a/b", "GET /base ")]
    {
        assert!(read_body(sidecar.get(path).await).await.unwrap().starts_with(seen), "{path}");
    }
    for (path, status) in [("/ab", 404), ("/paused", 429), ("/a/../paused", 400), ("/a/%2E%2e/paused", 400)] {
        let answer =
            read_until(&mut send_raw(&sidecar, &format!("GET {path} HTTP/1.1\r\n\r\n")).await, "}").await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
    let (long_key, mut open) = ("k".repeat(257), Vec::new());
    for (route, keys, status) in [
        ("keyed", &["a"][..], 200),
        ("keyed", &["a"], 429),
        ("keyed", &["é"], 200),
        ("keyed", &["b", "c"], 400),
        ("keyed", &[&long_key], 400),
        ("plain", &["a"], 200),
    ] {
        let headers: Vec<_> = keys.iter().map(|key| ("x-tenant", *key)).collect();
        open.push(sidecar.send("GET", &format!("/{route}/stream"), &headers).await);
        assert_eq!(open.last().unwrap().status(), status, "{route} {keys:?}");
    }
}

#[tokio::test]
async fn a_mistake_names_the_file_the_line_and_the_key() {
    let route = "routes:\n  - limit: v\n    upstream: http://127.0.0.1:1\n";
    for (config, words) in [
        (format!("{route}    timeuot: 5s\n"), ["agent.yaml:4:", "timeuot"]),
        (format!("{route}    timeout: 5\n"), ["agent.yaml:4: routes[0].timeout:", "with a unit"]),
        (format!("{route}    queue_limit: -1\n"), ["agent.yaml:4: routes[0].queue_limit:", "\"-1\""]),
        (format!("{route}    limit: w\n"), ["agent.yaml:4:", "limit"]),
        (format!("{route}    class: [a]\n"), ["agent.yaml:4:", "class"]),
        (
            format!("{route}    pushback_statuses: [429, 5xx]\n"),
            ["agent.yaml:4: routes[0].pushback_statuses:", "\"5xx\""],
        ),
        (
            format!("{route}    pushback_statuses: ' '\n"),
            ["agent.yaml:4: routes[0].pushback_statuses:", "empty"],
        ),
        (format!("{route}drain: soon\n"), ["agent.yaml:4: drain:", "soon"]),
        (
            format!("{route}  - {{limit: w, permits: true}}\n"),
            ["agent.yaml:4: routes[1]: prefix:", "an earlier route"],
        ),
        (format!("{route}  - {{permits: true}}\n"), ["agent.yaml:4: routes[1]: limit:", "required"]),
        (
            format!("{route}    listen: 0.0.0.0:1\n"),
            ["agent.yaml:2: routes[0]: listen:", "--allow-unauthenticated"],
        ),
        (
            route.replace("//", "//user:hunter2@"),
            ["agent.yaml:2: routes[0]: upstream:", "leave out credentials"],
        ),
        (route.replace("http://", ""), ["agent.yaml:2: routes[0]: upstream:", "use a URL"]),
        (
            route.replace("http", "https") + "    ca_file: missing.pem\n",
            ["agent.yaml:2: routes[0]: ca_file:", "missing.pem"],
        ),
        (
            format!("{route}    http_version: 3\n"),
            ["agent.yaml:4: routes[0].http_version:", "auto, 1.1 or 2"],
        ),
        (format!("{route}    http_version: 1.1\n    http2: true\n"), ["routes[0]: http_version:", "http2"]),
        (format!("{route}    proxy: socks5://pod:hunter2@p:1\n"), ["routes[0]: proxy:", "http or https"]),
        (format!("{route}    proxy: http://pod:hunter2/x@p:1\n"), ["routes[0]: proxy:", "percent-encode"]),
        ("routes: []".into(), ["agent.yaml: routes:", "give 1 to"]),
        (format!("routes: {}", "[".repeat(100_000)), ["agent.yaml", ""]),
    ] {
        let error = check(&config).await.unwrap_err();
        assert!(words.iter().all(|word| error.contains(word)) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_file_as_people_save_it_gives_the_same_routes() {
    let clean = "routes:\n  - limit: \"7\"\n    permits: true\n    queue_limit: 5\n";
    let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = check(clean).await.unwrap();
    assert!(expected.contains("127.0.0.1:7402") && expected.contains("5 for 1s"), "{expected}");
    for saved in [
        format!("\u{feff}---\r\n# ours\r\n{}", clean.replace('\n', " \r\n")).into_bytes(),
        utf16,
        br#"{"routes": [{"limit": 7, "permits": true, "queueLimit": "5", "class": null}]}"#.into(),
        clean.replace("queue_limit", "queue-limit").into(),
    ] {
        assert_eq!(check(saved).await, Ok(expected.clone()));
    }
}

#[tokio::test]
async fn a_header_may_choose_the_class_and_a_route_may_wait_longer_for_a_borrow() {
    let (fleet, vendor) = (Fleet::start(FLEETCAP, 1).await, WebVendor::default());
    let set = "limit set vendor --max-concurrent 9 --classes paused:max=0 --classes web:reserved=1";
    assert!(fleet.cli(&set.split(' ').collect::<Vec<_>>()).await.status.success());
    let server = WebServer::start(vendor.routes()).await;
    // A borrow for a new class takes longer than the default wait.
    let link = SlowLink::start(&fleet.cluster.nodes[0].grpc, Duration::from_millis(1_200)).await;
    let flags =
        format!("--upstream {} --class paused --class-header X-Class --borrow-wait 20s", server.url(""));
    let sidecar = Sidecar::start(&fleet.program, &format!("127.0.0.1:{}", link.port), &flags);
    sidecar.until_probe("/readyz", 200).await;
    for (classes, expected) in [
        (&["web"][..], "200 -"),
        (&[], "429 full"),
        (&["other"], "500 unknown_class"),
        (&["Not A Name"], "500 unknown_class"),
        (&["web", "paused"], "400 bad_class"),
    ] {
        let headers: Vec<_> = classes.iter().map(|class| ("x-class", *class)).collect();
        assert_eq!(verdict(&sidecar.send("GET", "/ms/0", &headers).await), expected, "{classes:?}");
    }
}

#[tokio::test]
async fn a_proxy_variable_that_a_route_would_ignore_is_warned_of() {
    for (variables, flags, warned) in [
        (&[("HTTPS_PROXY", "pod:hunter2@p:1")][..], "", true),
        (&[("https_proxy", "p:1"), ("NO_PROXY", "other.test")], "", true),
        (&[("HTTPS_PROXY", "p:1"), ("NO_PROXY", ".vendor.test")], "", false),
        (&[("HTTP_PROXY", "p:1"), ("HTTPS_PROXY", "")], "", false),
        (&[("HTTPS_PROXY", "p:1")], "--proxy env", false),
        (&[("HTTPS_PROXY", "p:1")], "--proxy none", false),
    ] {
        let mut command = Process::command(FLEETCAP.as_ref());
        let line = format!("agent --check --limit v --upstream https://api.vendor.test {flags}");
        let output = command
            .env_clear()
            .envs(variables.iter().copied())
            .args(line.split_whitespace())
            .output()
            .await
            .unwrap();
        let log = text(&output.stderr);
        assert!(
            output.status.success() && log.contains(variables[0].0) == warned && !log.contains("hunter2"),
            "{variables:?} {log}"
        );
    }
}
