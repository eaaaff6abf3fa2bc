//! A CRC-32 in front of some bytes.

pub fn sealed(payload: &[u8]) -> Vec<u8> {
    [&crc32fast::hash(payload).to_be_bytes(), payload].concat()
}

pub fn unsealed(bytes: &[u8]) -> Option<&[u8]> {
    let (sum, payload) = bytes.split_first_chunk()?;
    (u32::from_be_bytes(*sum) == crc32fast::hash(payload)).then_some(payload)
}
