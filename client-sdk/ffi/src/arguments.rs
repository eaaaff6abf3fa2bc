//! Checks the pointers that callers pass. Each function here needs its pointer to be null or valid.

use std::{
    ffi::{CStr, c_char},
    mem::MaybeUninit,
};

use crate::status::Error;

/// A setting, or an HTTP header.
#[repr(C)]
pub struct Pair {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// Where a result goes. It is set to its default at once, so that an error leaves no stale handle there.
#[inline]
pub unsafe fn output<'a, T: Default>(name: &str, pointer: *mut T) -> Result<&'a mut T, Error> {
    // SAFETY: the caller's, and it is not read before it is written.
    let place = unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() };
    Ok(place.ok_or_else(|| null(name))?.write(T::default()))
}

pub unsafe fn buffer<'a, T>(
    name: &str,
    pointer: *mut T,
    count: usize,
) -> Result<&'a mut [MaybeUninit<T>], Error> {
    match count {
        0 => Ok(&mut []),
        _ if pointer.is_null() => Err(null(name)),
        // SAFETY: the caller's.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(pointer.cast(), count) }),
    }
}

pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str, Error> {
    // SAFETY: the caller's.
    utf8(name, unsafe { bytes(name, pointer) }?)
}

pub unsafe fn settings<'a>(pairs: *const Pair, count: usize) -> Result<Vec<(&'a str, &'a str)>, Error> {
    let as_text = |(name, value)| {
        let name = utf8("a setting's name", name)?;
        Ok((name, utf8(&format!("the setting {name:?}"), value)?))
    };
    // SAFETY: the caller's.
    unsafe { byte_pairs("settings", pairs, count) }?.into_iter().map(as_text).collect()
}

type BytePair<'a> = (&'a [u8], &'a [u8]);

pub unsafe fn byte_pairs<'a>(
    name: &str,
    pairs: *const Pair,
    count: usize,
) -> Result<Vec<BytePair<'a>>, Error> {
    if count > 0 && pairs.is_null() {
        return Err(null(name));
    }
    // SAFETY: the caller's, which extends to each pair's own pointers.
    let read = |place| unsafe {
        let Pair { name, value } = pairs.add(place).read();
        Ok((bytes("a pair's name", name)?, bytes("a pair's value", value)?))
    };
    (0..count).map(read).collect()
}

unsafe fn bytes<'a>(name: &str, pointer: *const c_char) -> Result<&'a [u8], Error> {
    // SAFETY: the caller's.
    if pointer.is_null() { Err(null(name)) } else { Ok(unsafe { CStr::from_ptr(pointer) }.to_bytes()) }
}

fn utf8<'a>(name: &str, bytes: &'a [u8]) -> Result<&'a str, Error> {
    str::from_utf8(bytes).map_err(|_| Error::argument(format!("{name} is not UTF-8")))
}

fn null(name: &str) -> Error {
    Error::argument(format!("{name} is NULL"))
}
