//! CRC-32s of stretches of files, with the work shared by all ranks and cores.

use std::path::PathBuf;
use std::sync::Arc;

use crc32fast::Hasher;
use parking_lot::Mutex;
use shardkeep::internal::{Team, batches};
use shardkeep::{Error, Result};
use shardkeep_store::{FileReader, is_url};

const SEGMENT_BYTES: u64 = 16 << 20;
/// What stays in a core's cache. A bucket is asked for more at a time.
const READ_BYTES: u64 = 512 << 10;

/// Bytes of a numbered file.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    pub(crate) file: usize,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// Collective. It reads through the page cache, where a second pass then finds the bytes.
pub(crate) fn crcs(
    team: &mut Team<'_>,
    stretches: &[Stretch],
    open: impl Fn(usize) -> Result<(Arc<dyn FileReader>, PathBuf)> + Sync,
) -> Result<Vec<u32>> {
    let segments = stretches.iter().enumerate().flat_map(|(number, whole)| {
        let segment = move |at| Stretch {
            offset: whole.offset + at,
            len: SEGMENT_BYTES.min(whole.len - at),
            ..*whole
        };
        (0..whole.len).step_by(SEGMENT_BYTES as usize).map(move |at| (number, segment(at)))
    });
    let jobs = batches(segments, SEGMENT_BYTES as usize, |it| it.1.len as usize)
        .skip(team.rank())
        .step_by(team.size());
    let (found, share) = (
        Mutex::new(Vec::new()),
        stretches.iter().map(|it| it.len).sum::<u64>() / team.size() as u64,
    );
    let request_bytes = 2 * team.batch_bytes() as u64;
    let worked = team.work(team.workers(), share, jobs, |buffer: &mut Vec<u8>, batch| {
        batch.into_iter().try_fold(0, |done, (number, Stretch { file, offset, len })| {
            let ((file, path), mut hasher) = (open(file)?, Hasher::new());
            let step = if is_url(&path) { request_bytes } else { READ_BYTES };
            for at in (0..len).step_by(step as usize) {
                buffer.resize(step.min(len - at) as usize, 0);
                file.read_at(offset + at, buffer)
                    .map_err(|error| Error::io("read", &path, error))?;
                hasher.update(buffer);
            }
            found.lock().push((number, offset, len, hasher.finalize()));
            Ok(done + len)
        })
    });
    let mut found = team.collect(worked.map(|()| found.into_inner()))?;
    found.sort_unstable();
    let mut hashers = vec![Hasher::new(); stretches.len()];
    found.into_iter().for_each(|(number, _, len, crc)| {
        hashers[number].combine(&Hasher::new_with_initial_len(crc, len))
    });
    Ok(hashers.into_iter().map(Hasher::finalize).collect())
}
