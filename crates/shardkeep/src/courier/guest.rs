//! The end on a rank that asks: files whose every call is a request to rank 0.

use std::collections::HashMap;
use std::io::Error;
use std::path::{Path, PathBuf};
use std::thread::ThreadId;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, bounded, never, unbounded};
use shardkeep_comm::{CommError, Link};
use shardkeep_store::{FileReader, FileWriter, Files, Medium};

use super::message::{Action, Head, Message, body_for, failure, malformed};

type Result<T, E = Error> = std::result::Result<T, E>;

/// A worker's request, with the bytes to write.
struct Call {
    path: PathBuf,
    action: Action,
    body: Vec<u8>,
    answer: Sender<Result<Vec<u8>>>,
}

pub(crate) struct Guest {
    calls: Receiver<Call>,
    asked: HashMap<u64, Call>,
    count: u64,
    /// When it last had nothing to wait for.
    since: Instant,
}

impl Guest {
    /// No message carries more than `piece` bytes of a file.
    pub(super) fn new(piece: usize) -> (Self, Remote) {
        let (sender, calls) = unbounded();
        let remote = Remote { calls: sender, piece, carrier: std::thread::current().id() };
        (Self { calls, asked: HashMap::new(), count: 0, since: Instant::now() }, remote)
    }

    pub(super) fn pump(&mut self, link: &mut Link) -> Result<bool, CommError> {
        self.carry(link).inspect_err(|_| {
            // No worker may go on waiting for an answer.
            std::mem::replace(&mut self.calls, never()).try_iter().for_each(drop);
            self.asked.clear();
        })
    }

    fn carry(&mut self, link: &mut Link) -> Result<bool, CommError> {
        let mut moved = link.poll()?;
        if self.asked.is_empty() {
            self.since = Instant::now();
        }
        for call in self.calls.try_iter() {
            (self.count, moved) = (self.count + 1, true);
            let head = Head::Request(call.path.clone().into(), call.action);
            Message { number: self.count, head, body: Vec::new() }.send(link, 0)?;
            if !matches!(call.action, Action::Close) {
                self.asked.insert(self.count, call);
            }
        }
        while let Some((peer, Message { number, head, body })) = Message::take(link)? {
            let mut call = self.asked.remove(&number).ok_or_else(|| malformed(link, peer))?;
            match head {
                Head::Send => {
                    let body = std::mem::take(&mut call.body);
                    self.asked.insert(number, call);
                    Message { number, head: Head::Bytes, body }.send(link, 0)?;
                }
                Head::Done => drop(call.answer.send(Ok(body))),
                Head::Failed(kind, why) => drop(call.answer.send(Err(failure(kind, why)))),
                Head::Request(..) | Head::Bytes => return Err(malformed(link, peer)),
            }
        }
        if !self.asked.is_empty() {
            // Its turn may be long in coming, and a stall is for rank 0 or its neighbours to notice.
            link.heartbeat();
            link.check_neighbours(self.since)?;
        }
        Ok(moved)
    }
}

/// Rank 0's files, for this rank's workers.
#[derive(Debug, Clone)]
pub(super) struct Remote {
    calls: Sender<Call>,
    piece: usize,
    /// The thread that carries the requests, and so cannot wait for one.
    carrier: ThreadId,
}

struct File {
    remote: Remote,
    path: PathBuf,
}

struct Writer(File);

struct Reader {
    file: File,
    size: u64,
}

impl File {
    fn post(&self, action: Action, body: Vec<u8>) -> Receiver<Result<Vec<u8>>> {
        let (answer, answered) = bounded(1);
        self.remote.calls.send(Call { path: self.path.clone(), action, body, answer }).ok();
        answered
    }

    fn ask(&self, action: Action, body: Vec<u8>) -> Result<Vec<u8>> {
        if std::thread::current().id() == self.remote.carrier {
            return Err(Error::other("only a worker can reach rank 0's files"));
        }
        let answer = self.post(action, body).recv();
        answer.unwrap_or_else(|_| Err(Error::other("the connection to rank 0 broke")))
    }
}

impl Files for Remote {
    fn medium(&self, _: &Path) -> Medium {
        Medium::Disk
    }

    fn create(&self, path: &Path, size_hint: u64) -> Result<Box<dyn FileWriter>> {
        let writer = Writer(File { remote: self.clone(), path: path.to_owned() });
        writer.0.ask(Action::Create { size_hint }, Vec::new())?;
        Ok(Box::new(writer))
    }

    fn open(&self, path: &Path) -> Result<Box<dyn FileReader>> {
        let file = File { remote: self.clone(), path: path.to_owned() };
        let size = file.ask(Action::Open, Vec::new())?.try_into();
        let size = size.map(u64::from_le_bytes).map_err(|_| Error::other("rank 0 sent no size"))?;
        Ok(Box::new(Reader { file, size }))
    }
}

impl FileWriter for Writer {
    fn alignment(&self) -> usize {
        1
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let piece = self.0.remote.piece;
        bytes.chunks(piece).zip((offset..).step_by(piece)).try_for_each(|(bytes, offset)| {
            let mut body = body_for(bytes.len());
            body.extend_from_slice(bytes);
            self.0.ask(Action::Write { offset }, body).map(drop)
        })
    }

    fn finish(&self, size: u64) -> Result<()> {
        self.0.ask(Action::Finish { size }, Vec::new()).map(drop)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.post(Action::Close, Vec::new());
    }
}

impl FileReader for Reader {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        // Padding may take a span a little past a batch, which is not worth a second request.
        let piece = self.file.remote.piece + 4096;
        bytes.chunks_mut(piece).zip((offset..).step_by(piece)).try_for_each(|(bytes, offset)| {
            let read = self.file.ask(Action::Read { offset, len: bytes.len() }, Vec::new())?;
            std::io::Read::read_exact(&mut &read[..], bytes)
        })
    }

    fn is_cached(&self, _: u64, _: usize) -> bool {
        false
    }

    fn evict(&self) {
        self.file.ask(Action::Evict, Vec::new()).ok();
    }
}
