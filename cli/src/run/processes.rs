//! Reads the system's list of processes.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fmt::Display,
    fs,
    os::unix::ffi::OsStringExt,
    process::Command,
};

use nix::unistd::{Pid, getpid};

#[derive(Clone)]
pub struct Process {
    /// As this process's system calls know it.
    pub id: Pid,
    pub name: String,
    pub is_zombie: bool,
    /// As the list knows them. They differ when /proc was mounted for an outer PID namespace.
    listed_id: i32,
    listed_parent: i32,
}

pub struct Processes {
    all: Vec<Process>,
    own_listed_id: i32,
}

impl Processes {
    /// A process that ends meanwhile is left out.
    pub fn list() -> Self {
        if cfg!(target_os = "linux") { Self::from_proc() } else { Self::from_ps() }
    }

    /// Parents come before their children. Those in `spared` are left out, with their own descendants.
    pub fn descendants(&self, spared: &[Pid]) -> Vec<Process> {
        let mut by_parent = HashMap::<_, Vec<_>>::new();
        for process in self.all.iter().filter(|process| !spared.contains(&process.id)) {
            by_parent.entry(process.listed_parent).or_default().push(process.clone());
        }
        let (mut found, mut searched) = (by_parent.remove(&self.own_listed_id).unwrap_or_default(), 0);
        while let Some(parent) = found.get(searched) {
            found.extend(by_parent.remove(&parent.listed_id).unwrap_or_default());
            searched += 1;
        }
        found
    }

    fn from_proc() -> Self {
        let own = status_of("self").unwrap_or_default();
        let depth = field(&own, "NSpid").map_or(0, |ids| ids.split_whitespace().count().saturating_sub(1));
        let read = |entry: fs::DirEntry| {
            let listed_id: i32 = entry.file_name().to_str()?.parse().ok()?;
            let status = status_of(listed_id)?;
            let id = if depth == 0 {
                listed_id
            } else {
                field(&status, "NSpid")?.split_whitespace().nth(depth)?.parse().ok()?
            };
            Some(Process {
                id: Pid::from_raw(id),
                name: field(&status, "Name")?.into(),
                is_zombie: field(&status, "State")?.starts_with('Z'),
                listed_id,
                listed_parent: field(&status, "PPid")?.parse().ok()?,
            })
        };
        let mut all: Vec<_> =
            fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect();
        let own_listed_id = field(&own, "Pid").and_then(|id| id.parse().ok()).unwrap_or(-1);
        // Under `hidepid` a process can hide even from its parent, as ssh-agent does, but not from this list.
        let children =
            fs::read_to_string("/proc/thread-self/children").ok().filter(|_| depth == 0).unwrap_or_default();
        let listed: HashSet<_> = all.iter().map(|process| process.listed_id).collect();
        for listed_id in children.split_whitespace().flat_map(str::parse).filter(|id| !listed.contains(id)) {
            let (id, name) = (Pid::from_raw(listed_id), "a process".into());
            all.push(Process { id, name, is_zombie: false, listed_id, listed_parent: own_listed_id });
        }
        Self { all, own_listed_id }
    }

    fn from_ps() -> Self {
        let ps = Command::new("ps")
            .args(["-A", "-opid=", "-oppid=", "-ostate=", "-oucomm="])
            .stdout(std::process::Stdio::piped())
            .spawn();
        let (own_child, output) = ps
            .map(|ps| (ps.id() as i32, ps.wait_with_output().map(|output| output.stdout).unwrap_or_default()))
            .unwrap_or_default();
        let read = |line: &str| {
            let mut words = line.split_whitespace();
            let (listed_id, listed_parent) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let (is_zombie, name) = (words.next()?.starts_with('Z'), words.collect::<Vec<_>>().join(" "));
            Some(Process {
                id: (listed_id != own_child).then_some(Pid::from_raw(listed_id))?,
                name,
                is_zombie,
                listed_id,
                listed_parent,
            })
        };
        Self {
            all: String::from_utf8_lossy(&output).lines().filter_map(read).collect(),
            own_listed_id: getpid().as_raw(),
        }
    }
}

/// The arguments of this process's parent, of that one's parent, and so on. Only Linux tells.
pub fn ancestors_arguments() -> impl Iterator<Item = Vec<OsString>> {
    let parent_of = |id: &String| Some(field(&status_of(id)?, "PPid")?.to_owned());
    std::iter::successors(Some("self".to_owned()), parent_of).skip(1).filter_map(|id| {
        let line = fs::read(format!("/proc/{id}/cmdline")).ok()?;
        Some(split_arguments(line.strip_suffix(&[0])?))
    })
}

pub fn split_arguments(joined: &[u8]) -> Vec<OsString> {
    joined.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into())).collect()
}

/// One of this process's sets of signals, with a bit for each from signal 1 up. Only Linux tells.
pub fn signal_mask(name: &str) -> u64 {
    let status = status_of("self").unwrap_or_default();
    field(&status, name).and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0)
}

fn status_of(id: impl Display) -> Option<String> {
    // A process's name may be any bytes.
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{id}/status")).ok()?).into_owned())
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
}

#[test]
#[ignore = "needs ps"]
fn ps_finds_the_descendants_that_proc_does() {
    let mut shell =
        Command::new("sh").args(["-c", "cat; :"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let names =
        |list: Processes| list.descendants(&[]).into_iter().map(|it| (it.id, it.name)).collect::<Vec<_>>();
    let settled = (0..60_000)
        .map(|_| names(Processes::from_proc()))
        .find(|found| found.last().is_some_and(|it| it.1 == "cat"));
    assert_eq!(Some(names(Processes::from_ps())), settled);
    shell.wait().unwrap();
}
