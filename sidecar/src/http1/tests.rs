use bytes::{Bytes, BytesMut};
use http::Method;

use super::*;

/// The data and the number of trailers, with the bytes cut into pieces at random. Also gives what is left over.
fn decode(bytes: &[u8], random: &mut fastrand::Rng) -> Result<(Vec<u8>, usize, Vec<u8>), String> {
    let (mut decoder, mut buffer, mut unread) = (Decoder::ChunkSize, BytesMut::new(), bytes);
    let (mut data, mut trailers, longest) = (Vec::new(), 0, random.usize(1..200));
    while !decoder.is_ended() {
        match decoder.decode(&mut buffer).map_err(|error| error.to_string())? {
            Some(frame) => {
                data.extend(frame.data_ref().into_iter().flatten());
                trailers += frame.trailers_ref().map_or(0, |trailers| trailers.len());
            }
            None if decoder.is_ended() => {}
            None if unread.is_empty() => return Err("unfinished".into()),
            None => buffer.extend(unread.split_off(..random.usize(1..=longest.min(unread.len()))).unwrap()),
        }
    }
    Ok((data, trailers, [&buffer[..], unread].concat()))
}

fn damage(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let (at, byte) = (random.usize(..bytes.len()), *random.choice(b"\r\n :;,0f\0\xff").unwrap());
    match random.u8(..3) {
        0 => bytes[at] = byte,
        1 => bytes.insert(at, byte),
        _ => drop(bytes.remove(at)),
    }
}

#[test]
fn a_chunked_body_reads_the_same_however_it_arrives_even_when_it_is_damaged() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5_000 {
        let (mut bytes, mut data, trailers) = (Vec::new(), Vec::new(), random.usize(..3));
        for _ in 0..random.u8(..5) {
            let chunk: Vec<_> =
                (0..random.usize(1..40)).map(|_| *random.choice(b"\r\n0a").unwrap()).collect();
            let extension = random.choice(["", " ", ";a=\"b\""]).unwrap();
            bytes
                .extend([format!("{:03X}{extension}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat());
            data.extend(chunk);
        }
        bytes.extend(format!("0\r\n{}\r\nNEXT", "A: b\r\n".repeat(trailers)).bytes());
        assert_eq!(decode(&bytes, &mut random), Ok((data, trailers, b"NEXT".into())));
        damage(&mut bytes, &mut random);
        assert_eq!(decode(&bytes, &mut random), decode(&bytes, &mut random), "{}", bytes.escape_ascii());
    }
}

#[test]
fn nothing_that_is_taken_from_a_damaged_head_can_start_a_line_of_its_own() {
    let (mut random, mut parsed) = (fastrand::Rng::with_seed(1), 0);
    let has_no_line_end = |bytes: &[u8]| !bytes.contains(&b'\r') && !bytes.contains(&b'\n');
    for start in ["POST /a?b HTTP/1.1", "HTTP/1.1 200 Fine"].repeat(20_000) {
        let mut head =
            format!("{start}\r\nEmpty:\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n")
                .into_bytes();
        (0..random.u8(1..4)).for_each(|_| damage(&mut head, &mut random));
        let head = Bytes::from(head);
        let request = RequestHead::parse(&head).map(|it| (it.target, it.headers));
        let response = || {
            ResponseHead::parse(&head, &Method::GET)
                .map(|it| (it.spelling.reason.unwrap_or_default(), it.headers))
        };
        if let Ok((line, headers)) = request.or_else(|_| response()) {
            assert!(
                has_no_line_end(&line) && headers.values().all(|value| has_no_line_end(value.as_bytes())),
                "{head:?}"
            );
            parsed += 1;
        }
    }
    assert!(parsed > 5_000, "{parsed}");
}
