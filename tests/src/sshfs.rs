//! Real sshfs clients of one folder, with their default caches.
//!
//! Each talks to an SFTP server of its own over a pipe, and is mounted in a namespace of the test's.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::scratch;

/// Mounts a client for each argument, and keeps them until its input ends.
const SCRIPT: &str = r#"
command -v sshfs >/dev/null || { echo "sshfs is missing; run scripts/setup sshfs" >&2; exit 1; }
server=$(ls /usr/lib*/*ssh/sftp-server | head -n 1)
trap 'umount --lazy client-*' EXIT
number=0
for flags; do
    printf '#!/bin/sh\nexec %s %s\n' "$server" "$flags" >ssh-$number
    chmod +x ssh-$number
    mkdir client-$number
    sshfs -o ssh_command="$PWD/ssh-$number" "none:$PWD/served" client-$number </dev/null >&2 || exit 1
    number=$((number + 1))
done
echo mounted
read -r _
"#;

/// What a machine that allows no FUSE mounts says.
const REFUSALS: [&str; 4] = [
    "fuse: device not found",
    "failed to open /dev/fuse",
    "mount failed: Operation not permitted",
    "unshare failed",
];

pub struct Clients {
    holder: Child,
    folder: TempDir,
}

impl Clients {
    /// A client for each set of flags for its server. Where FUSE mounts are not allowed, it prints
    /// that the test is left out, and returns `None`.
    pub fn mount(flags: &[&str]) -> Option<Self> {
        let folder = scratch();
        let log = folder.path().join("log");
        fs::create_dir(folder.path().join("served")).unwrap();
        let mut holder = Command::new("unshare")
            .args(["--map-root-user", "--mount", "sh", "-c", SCRIPT, "sh"])
            .args(flags)
            .current_dir(folder.path())
            .env("LC_ALL", "C")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let clients = Self { holder, folder };
        if line == "mounted\n" {
            return Some(clients);
        }
        let log = fs::read_to_string(log).unwrap();
        let refusal = log.lines().find(|line| REFUSALS.iter().any(|it| line.contains(it)));
        let refusal = refusal.unwrap_or_else(|| panic!("cannot mount sshfs: {log}"));
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        // Not with `eprintln`, whose output is hidden when a test passes.
        #[expect(clippy::explicit_write, reason = "the test harness captures `eprintln!`")]
        writeln!(std::io::stderr(), "LEFT OUT: {test} needs FUSE mounts ({refusal})").unwrap();
        None
    }

    /// `name` as a client sees it.
    pub fn path(&self, client: usize, name: &str) -> PathBuf {
        let (pid, folder) = (self.holder.id(), self.folder.path().display());
        format!("/proc/{pid}/root{folder}/client-{client}/{name}").into()
    }

    /// `name` on the server's own disk.
    pub fn served(&self, name: &str) -> PathBuf {
        self.folder.path().join("served").join(name)
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        // This closes its input first.
        self.holder.wait().ok();
    }
}
