//! What the wrapper and the holder tell each other. The holder's standard input is its end.

use std::{
    ffi::OsString,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStringExt, net},
    },
};

use anyhow::Context;
use nix::sys::signal::Signal;
use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, recvmsg, sendmsg,
    },
    stdio::dup2_stdin,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::processes::split_arguments;

/// Added to a signal's number if the whole process group got it.
const TO_GROUP: u8 = 0x80;

pub struct ToHolder(UnixStream);

pub struct ToWrapper(UnixStream);

/// The holder's last word: nothing of the job is left.
#[derive(Clone, Copy, PartialEq)]
pub enum Report {
    Ended,
    /// By SIGINT.
    Interrupted,
}

impl ToHolder {
    /// Also gives the other end, where this process's standard input is waiting to be taken for the command.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let ((ours, theirs), stdin) = (net::UnixStream::pair()?, io::stdin());
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [stdin.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&ours, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        Ok((Self(asynchronous(ours)?), theirs.into()))
    }

    /// They are not the holder's own arguments, or `pkill -f` for the job would kill what is there to clean up.
    pub async fn send_arguments(&mut self, arguments: impl Iterator<Item = OsString>) {
        let joined = arguments.map(OsString::into_vec).collect::<Vec<_>>().join(&0);
        // It fails only if the holder has ended.
        let _ = self.0.write_all(&[&(joined.len() as u32).to_be_bytes(), &joined[..]].concat()).await;
    }

    pub async fn pass_on(&mut self, signal: Signal, to_group: bool) {
        // It fails only if the holder has ended.
        let _ = self.0.write_u8(signal as u8 | if to_group { TO_GROUP } else { 0 }).await;
    }

    /// Call it once the holder has ended. `None` if that died, and may have left the job running.
    pub async fn report(&mut self) -> Option<Report> {
        let word = self.0.read_u8().await.ok()?;
        Some(if word == Report::Interrupted as u8 { Report::Interrupted } else { Report::Ended })
    }
}

impl ToWrapper {
    /// Afterwards this process has the wrapper's standard input.
    pub fn open() -> anyhow::Result<Self> {
        const NOT_OURS: &str = "only `fleetcap run` starts this";
        let socket = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())
            .context(NOT_OURS)?;
        let stdin = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        dup2_stdin(stdin.context(NOT_OURS)?)?;
        Ok(Self(asynchronous(socket)?))
    }

    /// From `run` on.
    pub async fn arguments(&mut self) -> io::Result<Vec<OsString>> {
        let mut joined = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut joined).await?;
        Ok(split_arguments(&joined))
    }

    /// A signal for the job, and whether the wrapper's whole group got it. `None` if the wrapper has died.
    ///
    /// Loses nothing if cancelled.
    pub async fn next_signal(&mut self) -> Option<(Signal, bool)> {
        let word = self.0.read_u8().await.ok()?;
        Some((i32::from(word & !TO_GROUP).try_into().ok()?, word & TO_GROUP != 0))
    }

    pub async fn report(&mut self, report: Report) {
        // It fails only if the wrapper has died.
        let _ = self.0.write_u8(report as u8).await;
    }
}

fn asynchronous(socket: net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
