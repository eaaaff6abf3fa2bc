//! A route's `proxy` setting, and the variables that it may defer to.

use std::env;

use anyhow::{Context, ensure};
use fleetcap_sidecar::Proxy;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

/// No error repeats the URL, which may hold credentials.
pub fn choose(setting: Option<&str>, upstream: &Uri) -> anyhow::Result<Option<Proxy>> {
    match setting.map(str::trim) {
        None | Some("none") => Ok(None),
        Some("env") => {
            from_environment(upstream).map(|(name, url)| parse(&url, upstream).context(name)).transpose()
        }
        Some(url) => parse(url, upstream).map(Some),
    }
}

/// The variable that names a proxy for this upstream, and its value.
pub fn from_environment(upstream: &Uri) -> Option<(&'static str, String)> {
    let first_set = |names: &[&'static str]| {
        names
            .iter()
            .find_map(|name| Some((*name, env::var(name).ok().filter(|value| !value.trim().is_empty())?)))
    };
    let exempt = first_set(&["no_proxy", "NO_PROXY"]).unwrap_or_default().1;
    // The library lets `*` stand only for names, and curl and the rest let it stand for addresses too.
    let exempt = if exempt.trim() == "*" { "*,0.0.0.0/0,::/0".into() } else { exempt };
    Matcher::builder().all("any").no(exempt).build().intercept(upstream)?;
    match upstream.scheme_str() {
        Some("https") => first_set(&["https_proxy", "HTTPS_PROXY"]),
        _ => first_set(&["http_proxy", "HTTP_PROXY"]),
    }
}

fn parse(url: &str, upstream: &Uri) -> anyhow::Result<Proxy> {
    const ADVICE: &str = "use an http or https URL such as http://USER:PASSWORD@HOST:3128, and percent-encode any @, /, ? or # in the password";
    let url = url.trim().trim_end_matches('/');
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    ensure!(!after_scheme.contains(['/', '?', '#']) && after_scheme.matches('@').count() <= 1, ADVICE);
    let found = Matcher::builder().all(url).build().intercept(upstream).context(ADVICE)?;
    ensure!(super::route::is_web_url(found.uri()), ADVICE);
    Ok(Proxy { url: found.uri().clone(), authorization: found.basic_auth().cloned() })
}
