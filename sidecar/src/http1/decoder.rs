//! Takes a body's data and trailers out of the bytes that have been read.

use bytes::{Buf, Bytes, BytesMut};
use http_body::{Frame, SizeHint};
use httparse::Status;

use super::{
    ReadError,
    head::{EndFinder, parse_fields},
};

/// A chunk's size, with any extensions.
const MAX_SIZE_LINE_BYTES: usize = 1_024;
const BAD_CHUNK: ReadError = ReadError::Malformed("a chunk of the body is malformed");

/// What comes next. A number is how many bytes are left, and is never zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decoder {
    Length(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers(EndFinder),
    Ended,
}

impl Decoder {
    pub fn with_length(length: u64) -> Self {
        if length == 0 { Self::Ended } else { Self::Length(length) }
    }

    pub fn is_ended(&self) -> bool {
        *self == Self::Ended
    }

    pub fn size_hint(&self) -> SizeHint {
        match self {
            Self::Length(left) => SizeHint::with_exact(*left),
            Self::Ended => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }

    /// The whole body, if its length is known and all of it has been read.
    pub fn take_whole(&mut self, buffer: &mut BytesMut) -> Option<Bytes> {
        let length = self.size_hint().exact().filter(|length| *length <= buffer.len() as u64)?;
        *self = Self::Ended;
        Some(if length == 0 { Bytes::new() } else { buffer.split_to(length as usize).freeze() })
    }

    /// `None` if more must be read, or if the body [has ended](Self::is_ended).
    pub fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame<Bytes>>, ReadError> {
        while !buffer.is_empty() {
            match self {
                Self::Ended => break,
                Self::UntilClose => return Ok(Some(Frame::data(buffer.split().freeze()))),
                Self::Length(left) | Self::Chunk(left) => {
                    let data = buffer.split_to((*left).min(buffer.len() as u64) as usize).freeze();
                    *left -= data.len() as u64;
                    *self = match *self {
                        Self::Length(0) => Self::Ended,
                        Self::Chunk(0) => Self::ChunkEnd,
                        unfinished => unfinished,
                    };
                    return Ok(Some(Frame::data(data)));
                }
                Self::ChunkSize => {
                    let Some((line, size)) = chunk_size(buffer)? else { break };
                    buffer.advance(line);
                    *self = if size == 0 { Self::Trailers(EndFinder::default()) } else { Self::Chunk(size) };
                }
                Self::ChunkEnd => match buffer[..] {
                    [b'\r'] => break,
                    [b'\r', b'\n', ..] => {
                        buffer.advance(2);
                        *self = Self::ChunkSize;
                    }
                    _ => return Err(BAD_CHUNK),
                },
                Self::Trailers(finder) => {
                    let Some(length) = finder.find(buffer)? else { break };
                    let (trailers, _) = parse_fields(&buffer.split_to(length).freeze())?;
                    *self = Self::Ended;
                    return Ok((!trailers.is_empty()).then(|| Frame::trailers(trailers)));
                }
            }
        }
        Ok(None)
    }
}

/// The line's length, and the chunk's.
fn chunk_size(buffer: &[u8]) -> Result<Option<(usize, u64)>, ReadError> {
    let line = &buffer[..buffer.len().min(MAX_SIZE_LINE_BYTES)];
    // httparse takes a line with no digits for zero, and lets an extension hide a line's end.
    match httparse::parse_chunk_size(line) {
        _ if !line[0].is_ascii_hexdigit() => Err(BAD_CHUNK),
        Ok(Status::Complete((length, size))) if !line[..length - 1].contains(&b'\n') => {
            Ok(Some((length, size)))
        }
        Ok(Status::Partial) if line.len() < MAX_SIZE_LINE_BYTES => Ok(None),
        _ => Err(BAD_CHUNK),
    }
}
