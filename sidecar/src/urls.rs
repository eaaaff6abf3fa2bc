//! Takes URLs apart as bytes, so that whatever is not changed stays exactly as it was.

use http::uri::Authority;

/// A scheme, a host and a port.
#[derive(Clone, Debug)]
pub struct Origin {
    pub secure: bool,
    pub authority: Authority,
}

impl Origin {
    pub fn new(secure: bool, authority: &Authority) -> Self {
        Self { secure, authority: authority.clone() }
    }

    /// An `http` or `https` URL's origin, and all that follows it.
    pub fn split(url: &[u8]) -> Option<(Self, &[u8])> {
        let (secure, rest) = match strip_prefix_in_any_case(url, "https://") {
            Some(rest) => (true, rest),
            None => (false, strip_prefix_in_any_case(url, "http://")?),
        };
        Self::split_after_scheme(secure, rest)
    }

    /// Credentials before the host are left out.
    pub fn split_after_scheme(secure: bool, url: &[u8]) -> Option<(Self, &[u8])> {
        let (authority, rest) = split_at_any(url, b"/?#");
        let authority = Authority::try_from(authority.rsplit(|byte| *byte == b'@').next()?).ok()?;
        let has_sound_port =
            authority.port().is_some() || matches!(&authority.as_str()[authority.host().len()..], "" | ":");
        has_sound_port.then_some((Self { secure, authority }, rest))
    }

    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(self.usual_port())
    }

    pub fn has_usual_port(&self) -> bool {
        self.port() == self.usual_port()
    }

    pub fn has_host_of(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|origin| origin.authority.host().trim_end_matches('.'));
        ours.eq_ignore_ascii_case(theirs)
    }

    /// Whether a URL with this origin means that upstream. A server behind a balancer that ends TLS often says `http`.
    pub fn means(&self, upstream: &Self) -> bool {
        let same_port = self.port() == upstream.port() || self.has_usual_port() && upstream.has_usual_port();
        self.has_host_of(upstream) && same_port && (upstream.secure || !self.secure)
    }

    fn usual_port(&self) -> u16 {
        if self.secure { 443 } else { 80 }
    }
}

/// The path, and then the query and fragment.
pub fn split_path(target: &[u8]) -> (&[u8], &[u8]) {
    split_at_any(target, b"?#")
}

/// What follows `prefix`, if that is whole segments of the target's path.
pub fn after_segments<'a>(target: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    target.strip_prefix(prefix.as_bytes()).filter(|rest| matches!(rest, [] | [b'/' | b'?' | b'#', ..]))
}

/// Joins them into a target whose path is never empty.
pub fn join(prefix: &str, rest: &[u8]) -> Vec<u8> {
    let root = if prefix.is_empty() && !rest.starts_with(b"/") { "/" } else { prefix };
    [root.as_bytes(), rest].concat()
}

/// The target that a relative reference, such as `../next?page=2`, leads to from `base` (RFC 3986, section 5.2).
pub fn resolve(base: &[u8], reference: &[u8]) -> Vec<u8> {
    let (path, query) = split_path(reference);
    let mut segments: Vec<_> = split_path(base).0.split(|byte| *byte == b'/').skip(1).collect();
    segments.pop();
    let mut steps = path.split(|byte| *byte == b'/').peekable();
    while let Some(step) = steps.next() {
        segments.truncate(segments.len().saturating_sub(usize::from(step == b"..")));
        match step {
            b"." | b".." => segments.extend(steps.peek().is_none().then_some(&b""[..])),
            _ => segments.push(step),
        }
    }
    [b"/", &segments.join(&b'/')[..], query].concat()
}

/// Whether an upstream could take some segment to mean the parent directory.
pub fn climbs(path: &[u8]) -> bool {
    if !path.contains(&b'%') && memchr::memmem::find(path, b"..").is_none() {
        return false;
    }
    let decoded: Vec<u8> = percent_encoding::percent_decode(path).collect();
    decoded.split(|byte| b"/\\;".contains(byte)).any(|segment| segment == b"..")
}

pub fn split_at_any<'a>(bytes: &'a [u8], ends: &[u8]) -> (&'a [u8], &'a [u8]) {
    bytes.split_at(bytes.iter().position(|byte| ends.contains(byte)).unwrap_or(bytes.len()))
}

pub fn strip_prefix_in_any_case<'a>(bytes: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    let (start, rest) = bytes.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix.as_bytes()).then_some(rest)
}
