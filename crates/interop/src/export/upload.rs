//! Streaming an export's files into a bucket, where they appear once all are complete.
//!
//! An object's parts must be filled nearly in order, so each file is one rank's.

use std::collections::{BTreeSet, HashMap};

use crc32fast::Hasher;
use parking_lot::Mutex;
use shardkeep::internal::{Reader, Source, Team, batches};
use shardkeep::{Error, Result};
use shardkeep_store::{FileWriter, Medium};

use super::destination::Destination;
use super::windows::{Window, copy, windows};
use super::{Item, OutputFile};

/// Beside the parts: a worker's buffers, the connections and the program.
const OTHER_BYTES: usize = 24 << 20;

/// Collective.
pub(super) fn upload(team: &mut Team<'_>, source: &dyn Source, to: &Destination<'_>) -> Result<()> {
    let mine = to.files.iter().enumerate().skip(team.rank()).step_by(team.size());
    let (memory, share) = (team.memory(), mine.clone().map(|it| it.1.size).sum());
    let filled: Result<Vec<_>> = team.as_one(share, |team| {
        to.files.iter().try_for_each(|file| check_room(memory, file))?;
        mine.map(|(number, file)| {
            let writer = to
                .store
                .replace(&to.folder.join(&file.name), file.size)
                .map_err(to.failed(&file.name))?;
            fill(team, source, to, file, &*writer).map(|()| (number, writer))
        })
        .collect()
    });
    let filled = team.vote(filled)?;
    let stale = team.on_first(|| to.make_way(|_| false))?;
    for is_last in [false, true] {
        let due = filled.iter().filter(|it| (it.0 + 1 == to.files.len()) == is_last);
        let finished = team.work(team.workers(), 0, due, |(), (number, writer)| {
            let file = &to.files[*number];
            writer.finish(file.size).map(|()| 0).map_err(to.failed(&file.name))
        });
        team.vote(finished)?;
    }
    team.on_first(|| to.remove(&stale))
}

/// One part is sent while the next fills, and two may wait for a CRC: a header's and the directory's.
fn check_room(memory: usize, file: &OutputFile) -> Result<()> {
    let has_crcs = file.items.iter().any(|item| !item.crc_places.is_empty());
    let part = Medium::Bucket.part_bytes(file.size);
    let needed = (2 + 2 * usize::from(has_crcs)) * part + OTHER_BYTES;
    if needed <= memory || part == Medium::Bucket.part_bytes(0) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{} is so large that its parts are {} MiB each; pass --memory {}MiB or more",
        file.name,
        part >> 20,
        needed >> 20
    )))
}

enum Piece<'a> {
    Frame(u64, &'a [u8]),
    Window(Window<'a>),
}

fn fill(
    team: &mut Team<'_>,
    source: &dyn Source,
    to: &Destination<'_>,
    file: &OutputFile,
    writer: &dyn FileWriter,
) -> Result<()> {
    let (reader, catalog, crcs) = (Reader::new(source, team), source.catalog(), Crcs::default());
    let (limit, reach) = (team.batch_bytes(), team.memory() / 8);
    let write =
        |offset, bytes: &[u8]| writer.write_at(offset, bytes).map_err(to.failed(&file.name));
    let mut frames = frames_without_crcs(file).into_iter().peekable();
    let pieces = file.items.iter().map(Some).chain([None]).flat_map(move |item| {
        let end = item.map_or(u64::MAX, |item| item.offset);
        let before = Vec::from_iter(std::iter::from_fn(|| frames.next_if(|frame| frame.0 < end)));
        let windows = item.into_iter().flat_map(move |item| windows(catalog, item, limit, reach));
        before
            .into_iter()
            .map(|(offset, bytes)| Piece::Frame(offset, bytes))
            .chain(windows.map(Piece::Window))
    });
    let jobs = batches(pieces, limit, |piece| match piece {
        Piece::Frame(_, bytes) => bytes.len(),
        Piece::Window(window) => window.bytes(),
    });
    let workers = team.uploaders(2 * Medium::Bucket.part_bytes(file.size), 2);
    team.work(workers, file.size, jobs, |buffers, batch| {
        let mut windows = Vec::new();
        for piece in batch {
            match piece {
                Piece::Frame(offset, bytes) => write(offset, bytes)?,
                Piece::Window(window) => windows.push(window),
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
    let (places, mut pieces) =
        (BTreeSet::from_iter(unknown.flat_map(|it| &it.crc_places)), Vec::new());
    for (start, bytes) in &file.frames {
        let (mut at, end) = (*start, start + bytes.len() as u64);
        for place in places.range::<&u64, _>(start..&end).map(|it| **it).chain([end]) {
            pieces.push((at, &bytes[(at - start) as usize..(place - start) as usize]));
            at = place + size_of::<u32>() as u64;
        }
    }
    pieces
}

/// The items that are being written, by offset: their bytes so far, and each stretch's offset and CRC.
#[derive(Default)]
struct Crcs(Mutex<HashMap<u64, (u64, Stretches)>>);

type Stretches = Vec<(u64, Hasher)>;

impl Crcs {
    /// Returns the item's CRC if it needs one, and this was its last stretch.
    fn add(&self, item: &Item, offset: u64, bytes: &[u8]) -> Option<u32> {
        item.crc_places.first()?;
        let mut hasher = Hasher::new();
        hasher.update(bytes);
        let mut open = self.0.lock();
        let (done, stretches) = open.entry(item.offset).or_default();
        *done += bytes.len() as u64;
        stretches.push((offset, hasher));
        let (_, mut stretches) = (*done == item.bytes()).then(|| open.remove(&item.offset))??;
        drop(open);
        stretches.sort_unstable_by_key(|it| it.0);
        let mut whole = Hasher::new();
        stretches.iter().for_each(|it| whole.combine(&it.1));
        Some(whole.finalize())
    }
}
