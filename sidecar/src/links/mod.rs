//! Rewrites the upstream's URLs in a response's headers, so that a client that follows one stays under the cap.

#[cfg(test)]
mod tests;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{ALT_SVC, LINK, REFRESH},
};

use crate::{
    routing::{Found, Table},
    urls::{Origin, join, resolve, split_at_any, split_path, strip_prefix_in_any_case},
};

pub struct Rewriter<'a> {
    pub table: &'a Table,
    pub call: &'a Found,
    /// The route's upstream.
    pub upstream: &'a Origin,
    /// The sidecar's scheme and host, as the caller names them.
    pub own_origin: &'a dyn Fn() -> String,
}

impl Rewriter<'_> {
    pub fn rewrite(&self, headers: &mut HeaderMap) {
        let mut has_alt_svc = false;
        for (name, value) in headers.iter_mut() {
            has_alt_svc |= name == ALT_SVC;
            if let Some(Ok(rewritten)) = self.header(name, value.as_bytes()).map(HeaderValue::try_from) {
                *value = rewritten;
            }
        }
        // It invites the client to go to the upstream directly next time.
        if has_alt_svc {
            headers.remove(ALT_SVC);
        }
    }

    /// `None` if it stays as it is.
    fn header(&self, name: &HeaderName, value: &[u8]) -> Option<Vec<u8>> {
        match name.as_str() {
            _ if name == LINK => Some(self.links(value)),
            _ if name == REFRESH => self.refresh(value),
            "location" | "content-location" | "operation-location" | "azure-asyncoperation" => {
                self.url(value)
            }
            // Vendors have many headers of their own for the next page or a job's status.
            name if strip_prefix_in_any_case(value, "http").is_some() && is_meant_to_be_followed(name) => {
                Origin::split(value).and_then(|_| self.url(value))
            }
            _ => None,
        }
    }

    /// `<URL>; rel="next", <URL>; title="<not one>"`
    fn links(&self, mut rest: &[u8]) -> Vec<u8> {
        let mut rewritten = Vec::new();
        while let [first, after @ ..] = rest {
            rewritten.push(*first);
            let (inside, after) = match first {
                b'<' => split_at_any(after, b">"),
                b'"' => after.split_at(quoted_length(after)),
                _ => (&[][..], after),
            };
            rewritten
                .extend((*first == b'<').then(|| self.url(inside)).flatten().as_deref().unwrap_or(inside));
            rest = after;
        }
        rewritten
    }

    /// `5; url=URL`, where `url=` and quotes are optional.
    fn refresh(&self, value: &[u8]) -> Option<Vec<u8>> {
        let url = split_at_any(value, b";,").1.get(1..)?.trim_ascii_start();
        let named =
            strip_prefix_in_any_case(url, "url").and_then(|rest| rest.trim_ascii_start().strip_prefix(b"="));
        let (url, after) = match named.unwrap_or(url).trim_ascii_start() {
            [quote @ (b'"' | b'\''), url @ ..] => split_at_any(url, &[*quote]),
            url => (url, &[][..]),
        };
        Some([&value[..value.len() - url.len() - after.len()], &self.url(url)?, after].concat())
    }

    fn url(&self, url: &[u8]) -> Option<Vec<u8>> {
        let (origin, rest) = match url {
            [b'/', b'/', rest @ ..] => Origin::split_after_scheme(self.upstream.secure, rest)?,
            _ if split_at_any(url, b"/?#").0.contains(&b':') => Origin::split(url)?,
            // The client resolves these against a URL that already leads here.
            _ if self.table.keeps_paths() || split_path(url).0.is_empty() => return None,
            [b'/', ..] => return self.relative(url),
            _ => return self.relative(&resolve(&self.call.target, url)),
        };
        // The upstream may repeat the host as a caller that uses the sidecar as its proxy gave it.
        let asked = self.call.proxied.as_ref();
        let echoed = asked.is_some_and(|asked| asked.authority == origin.authority)
            && (self.upstream.secure || !origin.secure);
        let origin = if echoed { self.upstream } else { &origin };
        let start = if origin.means(self.upstream) || asked.is_none() {
            self.start()
        } else {
            format!("http://{}", origin.authority)
        };
        let (scheme, host) = start.split_once("//")?;
        let before_path = &url[..url.len() - rest.len()];
        let credentials = before_path.rsplit(|byte| *byte == b'/').next()?;
        let credentials =
            &credentials[..credentials.iter().rposition(|byte| *byte == b'@').map_or(0, |at| at + 1)];
        Some(
            [scheme.as_bytes(), b"//", credentials, host.as_bytes(), &self.way_to(origin, &join("", rest))?]
                .concat(),
        )
    }

    fn relative(&self, target: &[u8]) -> Option<Vec<u8>> {
        let way = self.way_to(self.upstream, target)?;
        // A path that begins with two slashes would be read as a host.
        Some(if way.starts_with(b"//") { [self.start().as_bytes(), &way].concat() } else { way })
    }

    /// The scheme and host by which the caller reaches this route.
    fn start(&self) -> String {
        self.call.proxied.as_ref().map_or_else(self.own_origin, |asked| format!("http://{}", asked.authority))
    }

    /// Clients resolve `..` before they send a path, so it is resolved here first.
    fn way_to(&self, origin: &Origin, target: &[u8]) -> Option<Vec<u8>> {
        let target = resolve(b"/", &target[1..]);
        let (target, fragment) = split_at_any(&target, b"#");
        Some([&self.table.way_to(self.call, origin, target)?, fragment].concat())
    }
}

/// A URL in any other header is data, such as an issuer's name or an object's metadata in S3.
fn is_meant_to_be_followed(name: &str) -> bool {
    const WORDS: [&str; 10] =
        ["location", "url", "uri", "link", "redirect", "next", "prev", "page", "operation", "status"];
    !name.contains("-meta-") && WORDS.iter().any(|word| name.contains(word))
}

/// Up to and including the closing quote.
fn quoted_length(text: &[u8]) -> usize {
    let mut escaped = false;
    let closes = |byte: &u8| {
        let closes = !escaped && *byte == b'"';
        escaped = !escaped && *byte == b'\\';
        closes
    };
    text.iter().position(closes).map_or(text.len(), |at| at + 1)
}
