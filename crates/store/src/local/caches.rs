//! Invalidating the caches of a network file system's client.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::Result;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, utimensat};

use crate::error::is_absent;

/// Makes this host drop its listing of `folder`, as sshfs and NFS do when it changes the folder.
/// Fails only if the server has no such folder.
pub(super) fn expire_listing(folder: &Path) -> Result<()> {
    let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps { last_access: time(UTIME_NOW), last_modification: time(UTIME_OMIT) };
    // With the dot, a file at that path is refused and not changed.
    match utimensat(CWD, folder.join("."), &times, AtFlags::empty()).map_err(Into::into) {
        Err(error) if !is_absent(&error) => {}
        outcome => return outcome,
    }
    // Only a folder's owner may set its times, but others may be allowed to write in it.
    let nonce = RandomState::new().hash_one(std::process::id());
    let probe = folder.join(format!(".shardkeep-{nonce:016x}"));
    match fs::create_dir(&probe).map(|()| fs::remove_dir(&probe)) {
        Err(error) if is_absent(&error) => Err(error),
        _ => Ok(()),
    }
}

/// The kernel may have cached the size of an earlier file of the same name, and would cut reads to it.
#[cfg(target_os = "linux")]
pub(super) fn expire_size(file: &fs::File) {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    rustix::fs::statx(file, "", flags, rustix::fs::StatxFlags::SIZE).ok();
}
