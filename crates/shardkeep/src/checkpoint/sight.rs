//! Files that another host has written: waiting until this one sees them, and saying so if it never does.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use shardkeep_store::{FileReader, Files, is_absent};

use crate::{Error, ErrorKind};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How long to wait for the files of one folder, all together.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    until: Instant,
}

impl Patience {
    /// It ends well before the other ranks would give up on this one.
    pub(super) fn new(files: &dyn Files, folder: &Path, timeout: Duration) -> Self {
        Self { until: Instant::now() + files.medium(folder).lag().min(timeout / 2) }
    }

    /// Opens a file that should exist, and perhaps have a known size.
    pub(super) fn open(
        self,
        files: &dyn Files,
        path: &Path,
        size: Option<u64>,
    ) -> io::Result<Box<dyn FileReader>> {
        let (mut pause, mut is_last) = (Duration::ZERO, false);
        loop {
            let opened = files.open(path);
            let lags = opened
                .as_ref()
                .map_or_else(is_absent, |file| size.is_some_and(|it| file.size() < it));
            if !lags || is_last {
                return opened;
            }
            is_last = Instant::now() >= self.until || shardkeep_comm::is_interrupted();
            std::thread::sleep(pause.min(self.until.saturating_duration_since(Instant::now())));
            pause = (2 * pause).clamp(Duration::from_millis(10), LONGEST_PAUSE);
            files.refresh(path);
        }
    }
}

/// The error for a file that one rank has, and `rank` does not see.
pub(super) fn unshared(rank: usize, file: &Path) -> Error {
    let folder = file.parent().unwrap_or(file).display();
    let name = file.file_name().unwrap_or_default().display();
    let message =
        format!("the ranks do not share the folder {folder}: rank {rank} cannot see {name} in it");
    Error::new(ErrorKind::Storage, message)
        .and("use a shared file system or a bucket; or turn `shared_folder` off, so that rank 0 writes and reads for all")
}
