//! Claims on a file system, where a rename decides.

use std::io::{Error, Result};
use std::path::Path;

use crate::{FileWriter, Store, if_there};

/// No target is longer.
const MOST_BYTES: usize = 1 << 30;

pub(crate) fn fill(file: &dyn FileWriter, bytes: &[u8]) -> Result<()> {
    file.write_at(0, bytes).and_then(|()| file.finish(bytes.len() as u64))
}

pub(crate) fn wrong_read_back() -> Error {
    Error::other("it reads back wrong")
}

pub(crate) fn promote<S: Store + ?Sized>(
    store: &S,
    claim: &Path,
    target: &Path,
    bytes: &[u8],
) -> Result<()> {
    let has_bytes = |path| store.read(path, bytes.len() + 1).map(|found| found == bytes);
    fill(&*store.reopen(claim)?, bytes)?;
    // It is small, and all else depends on it, so it is always read back.
    if !has_bytes(claim)? {
        return Err(wrong_read_back());
    }
    // NFS repeats a rename whose reply was lost, and then reports that the second one failed.
    store.rename(claim, target).or_else(|error| match has_bytes(target) {
        Ok(true) => Ok(()),
        _ => Err(error),
    })
}

pub(crate) fn retire<S: Store + ?Sized>(
    store: &S,
    target: &Path,
    marker: &Path,
    is_it: &dyn Fn(&[u8]) -> bool,
) -> Result<bool> {
    match if_there(store.read(target, MOST_BYTES))? {
        Some(bytes) if !is_it(&bytes) => return Ok(false),
        Some(_) if if_there(store.rename(target, marker))?.is_some() => return Ok(true),
        _ => {}
    }
    match if_there(store.put(marker, &[])) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(true),
        outcome => outcome.map(|_| true),
    }
}
