//! Where files are kept. A store knows nothing of what is in them.
//!
//! A file's bytes are durable once its writer has finished, and its name once its folder is synced.

mod buffer;
mod local;
#[cfg(feature = "simulated")]
pub mod simulated;

use std::fmt::Debug;
use std::io::Result;
use std::path::Path;

pub use buffer::AlignedBuffer;
pub use local::LocalStore;

/// Folders of files.
pub trait Store: Debug + Send + Sync {
    /// Creates a file that must not exist yet, and that will take about `size_hint` bytes.
    fn create(&self, path: &Path, size_hint: u64) -> Result<Box<dyn FileWriter>>;

    /// Opens a file for writing. It must exist, and keeps its content.
    fn reopen(&self, path: &Path) -> Result<Box<dyn FileWriter>>;

    /// Opens a file for reading.
    fn open(&self, path: &Path) -> Result<Box<dyn FileReader>>;

    /// The names in a folder, in no particular order.
    fn list(&self, folder: &Path) -> Result<Vec<String>>;

    /// Makes a folder and its parents, durably. Returns whether the folder is new.
    fn make_folder(&self, folder: &Path) -> Result<bool>;

    /// Makes the folder's list of names durable.
    fn sync_folder(&self, folder: &Path) -> Result<()>;

    /// Atomically gives a file another name in its folder, replacing any file of that name.
    fn rename(&self, from: &Path, to: &Path) -> Result<()>;

    /// Removes a file.
    fn remove(&self, path: &Path) -> Result<()>;

    /// Removes a folder, which must be empty.
    fn remove_folder(&self, folder: &Path) -> Result<()>;

    /// Whether I/O in `folder` only copies memory, so that there is no wait to overlap with work.
    fn is_memory(&self, folder: &Path) -> bool;

    /// Whether `path` itself is a symbolic link, whatever it leads to.
    fn is_link(&self, _path: &Path) -> bool {
        false
    }

    /// All of a file, unless it is longer than `limit`: then its first `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        let file = self.open(path)?;
        let mut bytes = vec![0; file.size().min(limit as u64) as usize];
        file.read_at(0, &mut bytes)?;
        Ok(bytes)
    }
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
}
