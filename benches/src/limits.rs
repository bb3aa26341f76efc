//! What the machine can do with no format, checksums or coordination.

use std::fs::{self, File, OpenOptions};
use std::io::Result;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use shardkeep_store::AlignedBuffer;

/// A way to do raw I/O. The limit is the fastest of them.
#[derive(Clone, Copy)]
pub struct Method {
    pub name: &'static str,
    direct: bool,
    threads: usize,
    request: usize,
}

pub const METHODS: [Method; 2] = [
    Method { name: "direct", direct: true, threads: 4, request: 4 << 20 },
    Method { name: "buffered", direct: false, threads: 1, request: 1 << 20 },
];

impl Method {
    /// Writes and syncs `bytes`, which are page-aligned in address and length.
    pub fn write(self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = self.open(OpenOptions::new().write(true).create(true).truncate(true), path)?;
        fallocate(&file, FallocateFlags::empty(), 0, bytes.len() as u64).ok();
        self.in_parallel(bytes.len(), |_, offset, len| {
            file.write_all_at(&bytes[offset..][..len], offset as u64)
        })?;
        file.sync_all()
    }

    /// Reads a file, and discards it.
    pub fn read(self, path: &Path) -> Result<()> {
        let file = self.open(OpenOptions::new().read(true), path)?;
        let size = file.metadata()?.len() as usize;
        self.in_parallel(size, |buffer, offset, len| {
            file.read_exact_at(buffer.first(len)?, offset as u64)
        })
    }

    /// A file system with no direct I/O is measured without it.
    fn open(self, options: &mut OpenOptions, path: &Path) -> Result<File> {
        let flags = if self.direct { libc::O_DIRECT } else { 0 };
        options.clone().custom_flags(flags).open(path).or_else(|_| options.open(path))
    }

    fn in_parallel(
        self,
        size: usize,
        request: impl Fn(&mut AlignedBuffer, usize, usize) -> Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let worker = || {
            let mut buffer = AlignedBuffer::default();
            let offsets = std::iter::repeat_with(|| next.fetch_add(self.request, Relaxed));
            offsets
                .take_while(|&offset| offset < size)
                .try_for_each(|at| request(&mut buffer, at, self.request.min(size - at)))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.threads).map(|_| scope.spawn(worker)).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a request does not panic"))
        })
    }
}

/// Drops the synced files under `path` from the page cache.
pub fn evict(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?)
}

/// Fills `len` bytes of new memory from `bytes`, as the root of a gather must at the least.
pub fn copy_to_new_memory(bytes: &[u8], len: usize) -> Result<AlignedBuffer> {
    let mut buffer = AlignedBuffer::zeroed(len)?;
    for part in buffer.first(len)?.chunks_mut(bytes.len()) {
        part.copy_from_slice(&bytes[..part.len()]);
    }
    Ok(buffer)
}
