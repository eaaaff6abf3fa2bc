//! Runs nodes with their syncs delayed. It needs strace.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

/// Writes a program into `dir` that runs `program`, with each of the system calls in `syncs` delayed.
pub fn program(program: &Path, dir: &Path, syncs: &str, delay: Duration) -> PathBuf {
    let (path, micros) = (dir.join("slow-disk"), delay.as_micros());
    let strace = format!(
        "strace -D -f --seccomp-bpf -o /dev/null -e trace={syncs} -e inject={syncs}:delay_exit={micros}"
    );
    fs::write(&path, format!("#!/bin/sh\nexec {strace} {program:?} \"$@\"\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}
