//! Parses a message's head, and works out how its body is framed (RFC 9112, section 6.3).

use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version,
    header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING},
};
use httparse::{EMPTY_HEADER, Header, ParserConfig, Status};

use super::{Decoder, MAX_HEAD_BYTES, ReadError, ReadError::Malformed, Spelling};
use crate::headers::{lists, words};

/// Room on the stack for the usual head.
const USUAL_HEADERS: usize = 32;
const BAD_HEADER: ReadError = Malformed("a header is malformed");

pub struct RequestHead {
    pub method: Method,
    /// Any bytes but spaces and control characters.
    pub target: Bytes,
    pub version: Version,
    pub headers: HeaderMap,
    pub spelling: Spelling,
    pub body: Decoder,
    pub keep_alive: bool,
}

pub struct ResponseHead {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub spelling: Spelling,
    pub body: Decoder,
    pub keep_alive: bool,
}

/// Finds the blank line that ends a head or trailers, looking at each byte once however slowly they come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EndFinder {
    line_start: usize,
    scanned: usize,
}

impl EndFinder {
    /// The length up to and including that line.
    pub fn find(&mut self, buffer: &[u8]) -> Result<Option<usize>, ReadError> {
        let (from, to) = (self.scanned, buffer.len().min(MAX_HEAD_BYTES));
        for line_end in memchr::memchr_iter(b'\n', &buffer[from..to]).map(|at| from + at + 1) {
            if matches!(&buffer[self.line_start..line_end], b"\r\n" | b"\n") {
                return Ok(Some(line_end));
            }
            self.line_start = line_end;
        }
        self.scanned = to;
        if to == MAX_HEAD_BYTES { Err(ReadError::TooLarge) } else { Ok(None) }
    }
}

impl RequestHead {
    pub fn parse(head: &Bytes) -> Result<Self, ReadError> {
        const BAD_LINE: ReadError = Malformed("the request line is not METHOD TARGET HTTP/1.1");
        // httparse would insist on UTF-8 in the target.
        let (line, rest) = head.split_at(memchr::memchr(b'\n', head).ok_or(BAD_LINE)? + 1);
        let mut parts = line.trim_ascii_end().split(|byte| *byte == b' ').filter(|part| !part.is_empty());
        let [Some(method), Some(target), Some(version), None] = std::array::from_fn(|_| parts.next()) else {
            return Err(BAD_LINE);
        };
        let version = match version {
            _ if target.iter().any(u8::is_ascii_control) => return Err(BAD_LINE),
            b"HTTP/1.1" => Version::HTTP_11,
            b"HTTP/1.0" => Version::HTTP_10,
            _ => return Err(BAD_LINE),
        };
        let (mut headers, spelling) = parse_fields(&head.slice_ref(rest))?;
        let keep_alive = keeps_alive(version, &headers);
        let body = match is_chunked(&headers) {
            None => Decoder::with_length(settle_length(&mut headers)?.unwrap_or(0)),
            Some(true) if version == Version::HTTP_11 => {
                headers.remove(CONTENT_LENGTH);
                Decoder::ChunkSize
            }
            Some(_) => return Err(Malformed("Transfer-Encoding needs HTTP/1.1, and must end in chunked")),
        };
        Ok(Self {
            method: Method::from_bytes(method).map_err(|_| BAD_LINE)?,
            target: head.slice_ref(target),
            keep_alive,
            version,
            headers,
            spelling,
            body,
        })
    }
}

impl ResponseHead {
    /// It is as lenient as browsers are. `method` is the request's.
    pub fn parse(head: &Bytes, method: &Method) -> Result<Self, ReadError> {
        const NOT_HTTP: ReadError = Malformed("the answer is not HTTP/1.1");
        let mut config = ParserConfig::default();
        config
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true);
        let (mut usual, mut many) = ([MaybeUninit::uninit(); USUAL_HEADERS], Vec::new());
        let room = room_for(head, &mut usual, &mut many, MaybeUninit::uninit());
        let mut response = httparse::Response::new(&mut []);
        let Ok(Status::Complete(_)) = config.parse_response_with_uninit_headers(&mut response, head, room)
        else {
            return Err(NOT_HTTP);
        };
        let status = response.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(NOT_HTTP)?;
        let version = if response.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
        let reason = response.reason.filter(|reason| Some(*reason) != status.canonical_reason());
        let reason = reason.map(|reason| Bytes::copy_from_slice(reason.as_bytes()));
        let (mut headers, mut spelling) = collect(head, response.headers)?;
        spelling.reason = reason;

        let keep_alive = keeps_alive(version, &headers);
        let body = match is_chunked(&headers) {
            _ if !may_have_body(method, status) => Decoder::Ended,
            None => settle_length(&mut headers)?.map_or(Decoder::UntilClose, Decoder::with_length),
            Some(chunked) => {
                headers.remove(CONTENT_LENGTH);
                if chunked { Decoder::ChunkSize } else { Decoder::UntilClose }
            }
        };
        let keep_alive = keep_alive && body != Decoder::UntilClose;
        Ok(Self { status, headers, spelling, body, keep_alive })
    }
}

pub fn may_have_body(method: &Method, status: StatusCode) -> bool {
    let opens_tunnel = method == Method::CONNECT && status.is_success();
    !(method == Method::HEAD || opens_tunnel || matches!(status.as_u16(), ..200 | 204 | 304))
}

/// Header lines and the blank line after them.
pub fn parse_fields(lines: &Bytes) -> Result<(HeaderMap, Spelling), ReadError> {
    let (mut usual, mut many) = ([EMPTY_HEADER; USUAL_HEADERS], Vec::new());
    match httparse::parse_headers(lines, room_for(lines, &mut usual, &mut many, EMPTY_HEADER)) {
        Ok(Status::Complete((_, fields))) => collect(lines, fields),
        _ => Err(BAD_HEADER),
    }
}

/// A place for each line, so that only a head's size limits how many headers it has.
fn room_for<'a, T: Copy>(head: &[u8], usual: &'a mut [T], many: &'a mut Vec<T>, empty: T) -> &'a mut [T] {
    match memchr::memchr_iter(b'\n', head).count() {
        lines if lines <= usual.len() => usual,
        lines => {
            many.resize(lines, empty);
            many
        }
    }
}

fn collect(head: &Bytes, fields: &[Header]) -> Result<(HeaderMap, Spelling), ReadError> {
    let too_many = |_| ReadError::TooLarge;
    let mut headers = HeaderMap::try_with_capacity(fields.len()).map_err(too_many)?;
    let mut spelling = Spelling::like(fields.first().map_or("", |field| field.name));
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| BAD_HEADER)?;
        spelling.note(&name, field.name.as_bytes()).map_err(too_many)?;
        let value = HeaderValue::from_maybe_shared(head.slice_ref(field.value)).or_else(|_| {
            let unfolded: Vec<_> = field.value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).collect();
            HeaderValue::from_bytes(&unfolded.join(&b' '))
        });
        headers.try_append(name, value.map_err(|_| BAD_HEADER)?).map_err(too_many)?;
    }
    Ok((headers, spelling))
}

/// `None` if there is no `Transfer-Encoding`.
fn is_chunked(headers: &HeaderMap) -> Option<bool> {
    let last = headers.get_all(TRANSFER_ENCODING).into_iter().next_back()?;
    let coding = last.as_bytes().rsplit(|byte| *byte == b',').next()?;
    Some(coding.trim_ascii().eq_ignore_ascii_case(b"chunked"))
}

pub fn content_length(headers: &HeaderMap) -> Result<Option<u64>, ReadError> {
    let mut lengths = words(headers, &CONTENT_LENGTH).map(number);
    match lengths.next() {
        None => Ok(None),
        Some(Some(first)) if lengths.all(|other| other == Some(first)) => Ok(Some(first)),
        Some(_) => Err(Malformed("Content-Length is not one whole number")),
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    let add =
        |sum: u64, digit: &u8| sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// Leaves one plain value in the header, since HTTP/2 passes it on as it is.
fn settle_length(headers: &mut HeaderMap) -> Result<Option<u64>, ReadError> {
    let mut values = headers.get_all(CONTENT_LENGTH).into_iter();
    let Some(first) = values.next() else { return Ok(None) };
    if let (Some(length), None) = (number(first.as_bytes()), values.next()) {
        return Ok(Some(length));
    }
    let length = content_length(headers)?;
    length.into_iter().for_each(|length| drop(headers.insert(CONTENT_LENGTH, length.into())));
    Ok(length)
}

fn keeps_alive(version: Version, headers: &HeaderMap) -> bool {
    // Something before us may have framed such a message the other way.
    let ambiguous = headers.contains_key(TRANSFER_ENCODING) && headers.contains_key(CONTENT_LENGTH);
    let offered = version == Version::HTTP_11 || lists(headers, &CONNECTION, "keep-alive");
    offered && !ambiguous && !lists(headers, &CONNECTION, "close")
}
