//! What rank 0 and the others say to each other about files.

use std::ffi::OsString;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use shardkeep_comm::{CommError, Link};

use crate::message::{decode, encode};

/// The failures that a caller tells apart. They travel by position.
const KINDS: [ErrorKind; 11] = [
    ErrorKind::NotFound,
    ErrorKind::NotADirectory,
    ErrorKind::UnexpectedEof,
    ErrorKind::StorageFull,
    ErrorKind::QuotaExceeded,
    ErrorKind::PermissionDenied,
    ErrorKind::ReadOnlyFilesystem,
    ErrorKind::TimedOut,
    ErrorKind::StaleNetworkFileHandle,
    ErrorKind::InvalidInput,
    ErrorKind::Unsupported,
];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Action {
    Create {
        size_hint: u64,
    },
    /// Its bytes follow once rank 0 has room for them.
    Write {
        offset: u64,
    },
    Finish {
        size: u64,
    },
    /// Gives up a file that is being written.
    Close,
    /// Answered with the file's size.
    Open,
    Read {
        offset: u64,
        len: usize,
    },
    Evict,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Head {
    Request(OsString, Action),
    /// Rank 0 has room for a write.
    Send,
    /// That write's bytes are the body.
    Bytes,
    /// What was read is the body.
    Done,
    Failed(Option<usize>, String),
}

pub(super) struct Message {
    /// The request that it belongs to.
    pub(super) number: u64,
    pub(super) head: Head,
    pub(super) body: Vec<u8>,
}

/// Room for a body of `len` bytes, and for what is sent after it.
pub(super) fn body_for(len: usize) -> Vec<u8> {
    Vec::with_capacity(len + 32 + Link::SPARE_BYTES)
}

pub(super) fn failed(error: &io::Error) -> Head {
    Head::Failed(KINDS.iter().position(|&kind| kind == error.kind()), error.to_string())
}

pub(super) fn failure(kind: Option<usize>, why: String) -> io::Error {
    io::Error::new(kind.and_then(|at| KINDS.get(at).copied()).unwrap_or(ErrorKind::Other), why)
}

impl Message {
    /// The head goes last, so that the body need not move.
    pub(super) fn send(self, link: &mut Link, to: usize) -> Result<(), CommError> {
        let (head, mut bytes) = (encode(&(self.number, self.head)), self.body);
        bytes.extend_from_slice(&head);
        bytes.extend((head.len() as u32).to_le_bytes());
        link.send(to, bytes)
    }

    /// A message that has arrived, and its sender.
    pub(super) fn take(link: &mut Link) -> Result<Option<(usize, Self)>, CommError> {
        let Some((peer, mut body)) = link.take() else { return Ok(None) };
        let split = || {
            let (rest, len) = body.split_last_chunk()?;
            let start = rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?;
            Some((start, decode(&rest[start..]).ok()?))
        };
        let (start, (number, head)) = split().ok_or_else(|| malformed(link, peer))?;
        body.truncate(start);
        Ok(Some((peer, Self { number, head, body })))
    }
}

pub(super) fn malformed(link: &mut Link, peer: usize) -> CommError {
    link.abort(format!("rank {peer} sent a malformed message about a file"))
}
