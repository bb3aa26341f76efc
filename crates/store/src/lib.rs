//! Where files are kept. A store knows nothing of what is in them.
//!
//! A file's bytes are durable once its writer has finished, and its name once its folder is synced.

mod any;
mod buffer;
mod claims;
mod local;
mod medium;
mod parallel;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "simulated")]
pub mod simulated;

use std::fmt::Debug;
use std::io::{Error, ErrorKind, Result};
use std::path::Path;

pub use any::{AnyStore, is_url};
pub use buffer::AlignedBuffer;
pub use local::LocalStore;
pub use medium::Medium;
pub use parallel::in_parallel;
#[cfg(feature = "s3")]
pub use s3::S3Store;

/// Files that are known by name. Ranks other than the first need no more.
pub trait Files: Debug + Send + Sync {
    /// What lies behind `path`, which need not exist.
    fn medium(&self, path: &Path) -> Medium;

    /// Creates a file that must not exist yet, and that will take about `size_hint` bytes. In a
    /// bucket it appears only when it is finished.
    fn create(&self, path: &Path, size_hint: u64) -> Result<Box<dyn FileWriter>>;

    /// Opens a file for reading.
    fn open(&self, path: &Path) -> Result<Box<dyn FileReader>>;

    /// All of a file, unless it is longer than `limit`: then its first `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        let file = self.open(path)?;
        let mut bytes = vec![0; file.size().min(limit as u64) as usize];
        file.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Makes this host ask again whether `path` exists, in case it remembers that it did not.
    fn refresh(&self, _path: &Path) {}
}

/// Folders of files.
///
/// A **claim** is an empty file that gives its writer the right to replace a **target** beside it.
/// Of its promotion and its revocation, exactly one succeeds. In a bucket, either passes through a
/// file with the claim's name and `.outcome`, which a kill may leave behind.
pub trait Store: Files {
    /// Creates a small file, which must not exist yet.
    fn put(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = self.create(path, 0)?;
        if bytes.is_empty() { Ok(()) } else { claims::fill(&*file, bytes) }
    }

    /// The names in a folder, in no particular order.
    fn list(&self, folder: &Path) -> Result<Vec<String>>;

    /// As `list`, but first expires any listing that this host has cached. That takes a change to
    /// the folder's times, so on a read-only mount the names may still be out of date.
    fn relist(&self, folder: &Path) -> Result<Vec<String>> {
        self.list(folder)
    }

    /// Replaces the content of a small file with as many bytes. `NotFound` if it has been removed.
    fn rewrite(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        claims::fill(&*self.reopen(path)?, bytes)
    }

    /// Removes a file, if it is there.
    fn remove(&self, path: &Path) -> Result<()>;

    /// Makes a folder and its parents, durably. Returns whether the folder is new.
    fn make_folder(&self, folder: &Path) -> Result<bool>;

    /// Makes the folder's list of names durable.
    fn sync_folder(&self, folder: &Path) -> Result<()>;

    /// Removes a folder if it is empty.
    fn remove_folder(&self, folder: &Path) -> Result<()>;

    /// Whether `path` itself is a symbolic link, whatever it leads to.
    fn is_link(&self, _path: &Path) -> bool {
        false
    }

    /// Atomically makes `bytes` the target, and ends the claim. `NotFound` if it has been revoked.
    fn promote(&self, claim: &Path, target: &Path, bytes: &[u8]) -> Result<()> {
        claims::promote(self, claim, target, bytes)
    }

    /// Ends a claim, and leaves `marker` in its place. Returns false if it had ended already.
    fn revoke(&self, claim: &Path, _target: &Path, marker: &Path) -> Result<bool> {
        if_there(self.rename(claim, marker)).map(|renamed| renamed.is_some())
    }

    /// Removes the target, and leaves `marker` in its place. Returns false, with the target still
    /// there, if `is_it` refuses its content.
    ///
    /// A file system cannot check and rename in one step. There the target becomes the marker, and
    /// may be one that was promoted after the check, so the caller must read the marker.
    fn retire(&self, target: &Path, marker: &Path, is_it: &dyn Fn(&[u8]) -> bool) -> Result<bool> {
        claims::retire(self, target, marker, is_it)
    }

    /// On a file system: opens a file for writing. It must exist, and keeps its content.
    fn reopen(&self, _path: &Path) -> Result<Box<dyn FileWriter>> {
        Err(ErrorKind::Unsupported.into())
    }

    /// On a file system: atomically gives a file another name in its folder, replacing any there.
    fn rename(&self, _from: &Path, _to: &Path) -> Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// In a bucket: writes exactly `size` bytes, which replace any file at `path` when finished.
    fn replace(&self, _path: &Path, _size: u64) -> Result<Box<dyn FileWriter>> {
        Err(ErrorKind::Unsupported.into())
    }

    /// In a bucket: discards the unfinished files of a folder whose names pass `is_dead`.
    fn abort_uploads(&self, _folder: &Path, _is_dead: &dyn Fn(&str) -> bool) -> Result<()> {
        Ok(())
    }
}

/// Whether an error says that there is nothing at a path.
pub fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// `None` if there is nothing at the call's path.
pub fn if_there<T>(outcome: Result<T>) -> Result<Option<T>> {
    outcome.map(Some).or_else(|error| if is_absent(&error) { Ok(None) } else { Err(error) })
}

/// A file being written, by several threads at once and at places that do not overlap.
pub trait FileWriter: Send + Sync {
    /// Writes are fastest when their address, offset and length are multiples of this.
    fn alignment(&self) -> usize;

    /// Writes all of `bytes`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Sets the file's size, and makes its bytes durable.
    fn finish(&self, size: u64) -> Result<()>;
}

/// A file being read, by several threads at once.
pub trait FileReader: Send + Sync {
    /// Its size when it was opened.
    fn size(&self) -> u64;

    /// Fills `bytes`. Reading past the end is an `UnexpectedEof`.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;

    /// Whether these bytes are probably in memory, so that many small reads cost no more than one.
    fn is_cached(&self, offset: u64, len: usize) -> bool;

    /// Drops its synced bytes from this host's cache, so that the next reads come from the store.
    fn evict(&self) {}

    /// Reads a long stretch that is not cached into some part of `buffer`.
    fn read_span<'a>(
        &self,
        offset: u64,
        len: usize,
        buffer: &'a mut AlignedBuffer,
    ) -> Result<&'a [u8]> {
        let bytes = buffer.first(len)?;
        self.read_at(offset, bytes)?;
        Ok(bytes)
    }

    /// A stream, if one request can bring a stretch of any length, piece by piece.
    fn stream(&self) -> Option<Box<dyn Stream + '_>> {
        None
    }
}

/// One thread's reads of a file, which are cheapest from front to back.
pub trait Stream {
    /// As [`FileReader::read_at`]. The reads that are to follow reach as far as `end`.
    fn read_at(&mut self, offset: u64, bytes: &mut [u8], end: u64) -> Result<()>;
}
