//! Callers that follow the upstream's own URLs stay under the cap.

use axum::{
    Router,
    extract::{Path, Request},
    response::Redirect,
    routing::any,
};
use fleetcap_tests::real::{pki::Authority, web::*};
use tokio::task::JoinSet;

use crate::{
    ask, fleet_with_cap,
    transparency::{https_server, mirror},
};

/// `/v2/go/PATH` redirects to the vendor's own `/PATH`, by the name that it was called.
fn redirecting(scheme: &'static str) -> Router {
    let go = async move |Path(path): Path<String>, request: Request| {
        let host = request
            .uri()
            .authority()
            .map_or_else(|| request.headers()["host"].to_str().unwrap(), |it| it.as_str());
        Redirect::temporary(&format!("{scheme}://{host}/{path}"))
    };
    Router::new().route("/v2/go/{*path}", any(go))
}

#[tokio::test]
async fn callers_that_follow_a_redirect_to_the_vendor_keep_to_the_cap_unless_the_route_says_not_to_rewrite() {
    for (flags, path, peak) in [("", "v2/held", 2), ("", "held", 2), ("--rewrite-urls=false", "held", 6)] {
        let (fleet, vendor) = (fleet_with_cap(2).await, WebVendor::default());
        let server =
            WebServer::start(vendor.routes().nest("/v2", vendor.routes()).merge(redirecting("http"))).await;
        let sidecar = fleet
            .sidecar(&format!(
                "--upstream {} --prefix /p --strip-prefix --max-wait 60s {flags}",
                server.url("/v2")
            ))
            .await;
        let redirect = sidecar.get(&format!("/p/go/{path}")).await;
        let calls: JoinSet<_> =
            (0..6).map(|_| web_client().request(get(header(&redirect, "location").unwrap()))).collect();
        vendor.sees(peak).await;
        sidecar.until_metric("queued", 6 - peak).await;
        vendor.set_open(true);
        assert!(calls.join_all().await.iter().all(|response| response.as_ref().unwrap().status() == 200));
        assert_eq!(vendor.counts().peak, peak);
    }
}

#[tokio::test]
async fn as_a_clients_proxy_it_picks_the_route_by_host_adds_tls_and_serves_no_other_host() {
    for protocols in [&["h2"][..], &[]] {
        let (fleet, authority) = (fleet_with_cap(9).await, Authority::default());
        let server = https_server(&authority, protocols, mirror().merge(redirecting("https"))).await;
        let sidecar = fleet.sidecar(&format!("{} --prefix /p --strip-prefix", server.flags)).await;
        let call = async |url: &str| {
            ask(&sidecar, format!("GET {url} HTTP/1.0\r\nAuthorization: secret\r\n\r\n")).await
        };
        let port = server.port;
        for host in ["localhost".into(), format!("LocalHost:{port}")] {
            assert!(call(&format!("http://{host}/p/x?y")).await.contains("GET /p/x?y HTTP"));
            let redirect = call(&format!("http://{host}/v2/go/next")).await;
            assert!(redirect.contains(&format!("location: http://{host}/next\r\n")), "{redirect}");
        }
        assert!(
            call(&sidecar.url("/p/x")).await.contains("GET /x HTTP"),
            "it may be both base URL and proxy"
        );
        for url in
            ["http://other.invalid/p/x", "http://localhost:1/p/x", "http://localhost@other.invalid/p/x"]
        {
            let answer = call(url).await;
            assert!(answer.contains("fleetcap-error: no_route") && !answer.contains("secret"), "{answer}");
        }
        let tunnel = ask(&sidecar, format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n")).await;
        assert!(tunnel.lines().next().unwrap().contains("ask for http://"), "{tunnel}");
    }
}
