//! The end on rank 0, which does the other ranks' reads and writes.
//!
//! A request is a few bytes until it gets one of a few slots, so memory does not grow with the ranks.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, unbounded};
use lru::LruCache;
use parking_lot::Mutex;
use shardkeep_comm::{CommError, Link};
use shardkeep_store::{FileReader, FileWriter, Files};

use super::message::{Action, Head, Message, body_for, failed, malformed};

const OPEN_READERS: NonZero<usize> = NonZero::new(64).unwrap();
/// The replies that are under way at once.
const MOST_UNSENT: usize = 4;

struct Request {
    peer: usize,
    number: u64,
    path: PathBuf,
    action: Action,
}

pub(crate) struct Host {
    slots: usize,
    timeout: Duration,
    /// Requests for new files, which also wait until few are being written.
    creations: VecDeque<Request>,
    waiting: VecDeque<Request>,
    being_written: HashSet<PathBuf>,
    /// Writes that have a slot, and whose bytes are on their way, by rank and number.
    expected: HashMap<(usize, u64), Request>,
    running: usize,
    last_progress: Instant,
    jobs: Option<Sender<(Request, Vec<u8>)>>,
    done: Receiver<(Request, io::Result<Vec<u8>>)>,
    threads: Vec<JoinHandle<()>>,
}

/// What the host's threads share.
struct OpenFiles {
    files: Arc<dyn Files>,
    writers: Mutex<HashMap<PathBuf, Arc<dyn FileWriter>>>,
    readers: Mutex<LruCache<PathBuf, Arc<dyn FileReader>>>,
}

impl Host {
    pub(super) fn new(files: Arc<dyn Files>, slots: usize, timeout: Duration) -> Self {
        let readers = Mutex::new(LruCache::new(OPEN_READERS));
        let open = Arc::new(OpenFiles { files, writers: Mutex::default(), readers });
        let ((jobs, queue), (finished, done)) = (unbounded::<(Request, Vec<u8>)>(), unbounded());
        let spawn = |_| {
            let (open, queue, finished) = (open.clone(), queue.clone(), finished.clone());
            let serve = move || {
                for (request, body) in queue {
                    let outcome = open.perform(&request, body);
                    finished.send((request, outcome)).ok();
                }
            };
            std::thread::Builder::new().name("shardkeep".into()).spawn(serve).ok()
        };
        let threads = (0..slots).filter_map(spawn).collect();
        let (creations, waiting, being_written, expected) = Default::default();
        let (running, last_progress, jobs) = (0, Instant::now(), Some(jobs));
        Self {
            slots,
            timeout,
            creations,
            waiting,
            being_written,
            expected,
            running,
            last_progress,
            jobs,
            done,
            threads,
        }
    }

    pub(super) fn pump(&mut self, link: &mut Link) -> Result<bool, CommError> {
        let mut moved = link.poll()?;
        if self.running == 0 {
            self.last_progress = Instant::now();
        }
        while let Some((peer, message)) = Message::take(link)? {
            self.accept(link, peer, message)?;
        }
        while let Ok((request, outcome)) = self.done.try_recv() {
            (self.running, self.last_progress, moved) = (self.running - 1, Instant::now(), true);
            self.answer(link, request, outcome)?;
            link.heartbeat();
        }
        while self.running + self.expected.len() < self.slots
            && link.unsent() < MOST_UNSENT
            && let Some(request) = self.next()
        {
            moved = true;
            if let Action::Write { .. } = request.action {
                Message { number: request.number, head: Head::Send, body: Vec::new() }
                    .send(link, request.peer)?;
                self.expected.insert((request.peer, request.number), request);
            } else {
                self.start(link, request, Vec::new())?;
            }
        }
        // The thread that pumps is alive and sends heartbeats, so nobody else would notice.
        if self.last_progress.elapsed() > self.timeout {
            return Err(link.abort(format!("rank 0's store did not answer for {:?}", self.timeout)));
        }
        Ok(moved)
    }

    fn accept(&mut self, link: &mut Link, peer: usize, message: Message) -> Result<(), CommError> {
        let Message { number, head, body } = message;
        match head {
            Head::Request(path, action) => {
                let is_creation = matches!(action, Action::Create { .. });
                let queue = if is_creation { &mut self.creations } else { &mut self.waiting };
                queue.push_back(Request { peer, number, path: path.into(), action });
                Ok(())
            }
            Head::Bytes => {
                let request =
                    self.expected.remove(&(peer, number)).ok_or_else(|| malformed(link, peer))?;
                self.start(link, request, body)
            }
            _ => Err(malformed(link, peer)),
        }
    }

    fn next(&mut self) -> Option<Request> {
        let has_room = self.being_written.len() < self.slots;
        let creation = has_room.then(|| self.creations.pop_front()).flatten();
        self.being_written.extend(creation.iter().map(|it| it.path.clone()));
        creation.or_else(|| self.waiting.pop_front())
    }

    fn start(&mut self, link: &mut Link, request: Request, body: Vec<u8>) -> Result<(), CommError> {
        self.running += 1;
        let sent = self.jobs.as_ref().and_then(|jobs| jobs.send((request, body)).ok());
        sent.ok_or_else(|| link.abort("rank 0 cannot start a thread".into()))
    }

    fn answer(
        &mut self,
        link: &mut Link,
        request: Request,
        outcome: io::Result<Vec<u8>>,
    ) -> Result<(), CommError> {
        if let Action::Close = request.action {
            self.being_written.remove(&request.path);
            return Ok(());
        }
        let (head, body) =
            outcome.map_or_else(|error| (failed(&error), Vec::new()), |body| (Head::Done, body));
        Message { number: request.number, head, body }.send(link, request.peer)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.jobs = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl OpenFiles {
    fn perform(
        &self,
        Request { path, action, .. }: &Request,
        body: Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        let writer = || self.writers.lock().get(path).cloned().ok_or(io::ErrorKind::NotFound);
        match *action {
            Action::Create { size_hint } => {
                let writer = self.files.create(path, size_hint)?;
                self.writers.lock().insert(path.clone(), writer.into());
            }
            Action::Write { offset } => writer()?.write_at(offset, &body)?,
            Action::Finish { size } => writer()?.finish(size)?,
            Action::Close => {
                let closed = self.writers.lock().remove(path);
                drop(closed);
            }
            Action::Open => return Ok(self.reader(path)?.size().to_le_bytes().into()),
            Action::Read { offset, len } => {
                let mut bytes = body_for(len);
                bytes.resize(len, 0);
                return self.reader(path)?.read_at(offset, &mut bytes).map(|()| bytes);
            }
            Action::Evict => self.reader(path)?.evict(),
        }
        Ok(Vec::new())
    }

    fn reader(&self, path: &PathBuf) -> io::Result<Arc<dyn FileReader>> {
        if let Some(reader) = self.readers.lock().get(path) {
            return Ok(reader.clone());
        }
        let reader: Arc<dyn FileReader> = self.files.open(path)?.into();
        self.readers.lock().put(path.clone(), reader.clone());
        Ok(reader)
    }
}
