//! Starting programs, alone or under `mpirun`.

use std::path::Path;
use std::process::Command;

#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// `program` as `ranks` ranks of a real MPI job, which is ended if it hangs.
pub fn mpirun(ranks: usize, program: &str) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/mpirun"));
    command.env("MPIEXEC_TIMEOUT", "300").args(["-n", &ranks.to_string(), program]);
    command
}

/// Makes a program find the stand-in for CUDA and NCCL, which cargo has built beside this test.
pub fn with_stand_in(command: &mut Command) -> &mut Command {
    let library = std::env::current_exe().unwrap().with_file_name("libstand_in.so");
    assert!(library.exists(), "{} has not been built", library.display());
    // cudarc asks for this name first, and must not find a real driver under it.
    let folder = library.with_file_name("stand-in");
    std::fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink("../libstand_in.so", folder.join("libcuda.so")).ok();
    let others = std::env::var_os("LD_LIBRARY_PATH");
    let folders = [folder].into_iter().chain(others.iter().flat_map(std::env::split_paths));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap()).envs(
        ["STAND_IN_LIBRARY", "SHARDKEEP_NCCL_LIBRARY", "LD_PRELOAD"].map(|name| (name, &library)),
    )
}

pub fn finish(command: &mut Command) -> Finished {
    // Jobs that start together race to make Open MPI's session folder, unless each has its own.
    let session = tempfile::tempdir().unwrap();
    let output = command.env("TMPDIR", session.path()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished {
        status: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}
