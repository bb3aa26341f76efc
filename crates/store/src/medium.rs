//! The kinds of storage, and what suits each.

use std::time::Duration;

/// The kind of storage at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Medium {
    /// I/O only copies memory, so there is no wait to overlap with work.
    Memory,
    /// A file system of this host.
    #[default]
    Disk,
    /// A file system that other hosts change too, such as NFS or Lustre.
    Network,
    /// An object store. It has no page cache, and cannot rename or reopen.
    Bucket,
}

impl Medium {
    /// The longest gap between two ranges that is cheaper to read than a second request.
    pub fn gap_bytes(self) -> u64 {
        match self {
            Self::Memory | Self::Disk => 64 << 10,
            Self::Network | Self::Bucket => 1 << 20,
        }
    }

    /// How long this host may take to see a file that another has written.
    pub fn lag(self) -> Duration {
        Duration::from_secs(if self == Self::Network { 60 } else { 0 })
    }

    /// The memory that each thread's write to a file of about `size` bytes may hold.
    pub fn part_bytes(self, size: u64) -> usize {
        /// S3 allows 10,000 parts, and the size may be an estimate.
        const PARTS: u64 = 9_500;
        match self {
            Self::Bucket => size.div_ceil(PARTS).next_multiple_of(1 << 20).max(8 << 20) as usize,
            _ => 0,
        }
    }
}
