//! Uploading an export's files into a bucket, where they appear once all are complete.
//!
//! An object's parts must be filled nearly in order, so each file is written by a single rank.

use std::collections::{BTreeSet, HashMap};

use crc32fast::Hasher;
use parking_lot::Mutex;
use shardkeep_core::{Call, Error, ErrorExt, Reader, Result, Source, batches};
use shardkeep_store::{FileWriter, Medium};

use super::destination::Destination;
use super::windows::{Window, copy, windows};
use crate::output::{Item, OutputFile};

/// The memory needed besides the upload parts: a worker's buffers, the connections and the program.
const OTHER_BYTES: usize = 24 << 20;

/// Writes the export to a bucket. It is collective.
pub(super) fn upload(call: &mut Call<'_>, source: &dyn Source, to: &Destination<'_>) -> Result<()> {
    let mine = to.files.iter().enumerate().skip(call.rank()).step_by(call.size());
    let (memory, share) = (call.budget.memory, mine.clone().map(|it| it.1.size).sum());
    let filled: Result<Vec<_>> = call.as_one_task(share, |call| {
        to.files.iter().try_for_each(|file| check_memory(memory, file))?;
        mine.map(|(number, file)| {
            let path = to.folder.join(&file.name);
            let writer = to.store.replace(&path, file.size).map_err(to.failed(&file.name))?;
            fill(call, source, to, file, &*writer).map(|()| (number, writer))
        })
        .collect()
    });
    let filled = call.ranks.vote(filled)?;
    let stale = call.ranks.on_rank_zero(|| to.remove_old_index(|_| false))?;
    for is_last in [false, true] {
        let due = filled.iter().filter(|it| (it.0 + 1 == to.files.len()) == is_last);
        let finished = call.work(call.budget.io_threads(), 0, due, |(), (number, writer)| {
            let file = &to.files[*number];
            writer.finish(file.size).map(|()| 0).map_err(to.failed(&file.name))
        });
        call.ranks.vote(finished)?;
    }
    call.ranks.on_rank_zero(|| to.remove(&stale))
}

/// Checks that `memory` holds the upload parts that are open at once. One is sent while the next
/// is filled, and two more may wait for a CRC: one with a zip header, and one with the zip
/// directory.
fn check_memory(memory: usize, file: &OutputFile) -> Result<()> {
    let part = Medium::Bucket.part_bytes(file.size);
    let needed = (2 + 2 * usize::from(file.has_crcs())) * part + OTHER_BYTES;
    if needed <= memory || part == Medium::Bucket.part_bytes(0) {
        return Ok(());
    }
    let (name, part, needed) = (&file.name, part >> 20, needed >> 20);
    Err(Error::invalid(format!(
        "{name} is so large that its parts are {part} MiB each; pass --memory {needed}MiB or more"
    )))
}

enum Segment<'a> {
    Frame(u64, &'a [u8]),
    Window(Window<'a>),
}

fn fill(
    call: &mut Call<'_>,
    source: &dyn Source,
    to: &Destination<'_>,
    file: &OutputFile,
    writer: &dyn FileWriter,
) -> Result<()> {
    let (reader, catalog) = (Reader::new(source, call.budget), source.catalog());
    let crcs = Crcs::default();
    let (limit, max_span) = (call.budget.batch_bytes(), call.budget.memory / 8);
    let write =
        |offset, bytes: &[u8]| writer.write_at(offset, bytes).map_err(to.failed(&file.name));
    let mut frames = frames_without_crcs(file).into_iter().peekable();
    let segments = file.items.iter().map(Some).chain([None]).flat_map(move |item| {
        let end = item.map_or(u64::MAX, |item| item.offset);
        let before = Vec::from_iter(std::iter::from_fn(|| frames.next_if(|frame| frame.0 < end)));
        let windows =
            item.into_iter().flat_map(move |item| windows(catalog, item, limit, max_span));
        let before = before.into_iter().map(|(offset, bytes)| Segment::Frame(offset, bytes));
        before.chain(windows.map(Segment::Window))
    });
    let jobs = batches(segments, limit, |segment| match segment {
        Segment::Frame(_, bytes) => bytes.len(),
        Segment::Window(window) => window.bytes(),
    });
    let workers = call.budget.upload_threads(2 * Medium::Bucket.part_bytes(file.size), 2);
    call.work(workers, file.size, jobs, |buffers, batch| {
        let mut windows = Vec::new();
        for segment in batch {
            match segment {
                Segment::Frame(offset, bytes) => write(offset, bytes)?,
                Segment::Window(window) => windows.push(window),
            }
        }
        copy((&reader, catalog), &windows, buffers, |item, offset, bytes| {
            let crc = crcs.add(item, offset, bytes).map(u32::to_le_bytes);
            crc.iter()
                .try_for_each(|crc| item.crc_places.iter().try_for_each(|&at| write(at, crc)))?;
            write(offset, bytes)
        })
    })
}

/// A byte can be written only once, so the places of CRCs that are still unknown are left out.
fn frames_without_crcs(file: &OutputFile) -> Vec<(u64, &[u8])> {
    let unknown = file.items.iter().filter(|item| item.bytes() > 0);
    let (places, mut segments) =
        (BTreeSet::from_iter(unknown.flat_map(|it| &it.crc_places)), Vec::new());
    for (start, bytes) in &file.frames {
        let (mut at, end) = (*start, start + bytes.len() as u64);
        for place in places.range::<&u64, _>(start..&end).map(|it| **it).chain([end]) {
            segments.push((at, &bytes[(at - start) as usize..(place - start) as usize]));
            at = place + size_of::<u32>() as u64;
        }
    }
    segments
}

/// The items that are being written, by offset: the bytes written so far, and the CRCs of those.
#[derive(Default)]
struct Crcs(Mutex<HashMap<u64, (u64, RangeCrcs)>>);

/// The offset and the CRC of each byte range.
type RangeCrcs = Vec<(u64, Hasher)>;

impl Crcs {
    /// Returns the item's CRC if it needs one, and these were the last of its bytes.
    fn add(&self, item: &Item, offset: u64, bytes: &[u8]) -> Option<u32> {
        item.crc_places.first()?;
        let mut hasher = Hasher::new();
        hasher.update(bytes);
        let mut open = self.0.lock();
        let (done, ranges) = open.entry(item.offset).or_default();
        *done += bytes.len() as u64;
        ranges.push((offset, hasher));
        let (_, mut ranges) = (*done == item.bytes()).then(|| open.remove(&item.offset))??;
        drop(open);
        ranges.sort_unstable_by_key(|it| it.0);
        let mut whole = Hasher::new();
        ranges.iter().for_each(|it| whole.combine(&it.1));
        Some(whole.finalize())
    }
}
