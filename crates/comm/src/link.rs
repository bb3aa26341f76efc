//! Collectives and failure detection on one channel.
//!
//! Ranks form a tree under rank 0, and a rank in a collective waits only for its neighbours. It
//! sends them heartbeats meanwhile, so the first deadline to pass is next to the rank at fault, and
//! the news of it floods the tree.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::hub::{Hub, Kind, Message};
use crate::{CommError, Communicator, Result, is_interrupted};

const FAN_OUT: usize = 32;

/// One channel among all ranks.
pub struct Link {
    rank: usize,
    size: usize,
    hub: Arc<Mutex<Hub>>,
    channel: u64,
    /// The number of collectives finished.
    round: u64,
    timeout: Duration,
    /// Parts of collectives, by sender, kind and round.
    parts: HashMap<(usize, Kind, u64), Vec<u8>>,
    direct: VecDeque<Message>,
    last_heard: HashMap<usize, Instant>,
    /// The first round that each departed rank will miss.
    departed: HashMap<usize, u64>,
    last_beat: Instant,
    /// No deadline runs from before this.
    renewed: Instant,
    receipt: Arc<()>,
    broken: Option<CommError>,
}

impl Link {
    /// Room to leave after a large message's bytes, so that sending need not move them.
    pub const SPARE_BYTES: usize = Hub::TRAILER_BYTES;

    pub(crate) fn new(rank: usize, size: usize, hub: Arc<Mutex<Hub>>, channel: u64) -> Self {
        let (parts, direct, last_heard, departed, receipt) = Default::default();
        let (round, timeout, last_beat, broken) = (0, Duration::MAX, Instant::now(), None);
        Self {
            rank,
            size,
            hub,
            channel,
            round,
            timeout,
            parts,
            direct,
            last_heard,
            departed,
            last_beat,
            renewed: last_beat,
            receipt,
            broken,
        }
    }

    pub(crate) fn begin(&mut self, timeout: Duration) -> Result<()> {
        self.timeout = timeout;
        let unusable =
            |error| CommError(format!("the communicator broke in an earlier call: {error}"));
        self.broken.as_ref().map(unusable).map_or(Ok(()), Err)
    }

    pub(crate) fn allows_threads(&self) -> bool {
        self.hub.lock().transport.allows_threads()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Another channel among the same ranks. All must fork between the same two collectives, and
    /// give each fork made there its own `label`.
    pub fn fork(&self, label: &str) -> Communicator {
        let channel =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((self.channel, self.round, label));
        Communicator::on(Self::new(self.rank, self.size, self.hub.clone(), channel))
    }

    /// The one collective. Every rank gets what rank 0 makes of all ranks' parts.
    ///
    /// `merge` is given this rank's children's results, and returns that of its subtree; on rank 0,
    /// the result for all. `serve` is called during waits, and says whether it found work.
    pub fn reduce(
        &mut self,
        merge: impl FnOnce(Vec<Vec<u8>>) -> Vec<u8>,
        serve: &mut dyn FnMut(&mut Self) -> Result<bool>,
    ) -> Result<Vec<u8>> {
        let since = Instant::now();
        let parts = self.children().map(|child| self.wait(child, Kind::Up, since, serve));
        let mut result = merge(parts.collect::<Result<_>>()?);
        if let Some(parent) = self.parent() {
            self.post(parent, Kind::Up, result)?;
            result = self.wait(parent, Kind::Down, Instant::now(), serve)?;
        }
        for child in self.children() {
            self.post(child, Kind::Down, result.clone())?;
        }
        // The caller may not poll again for hours, and a large message needs its sender's help.
        let (since, mut backoff) = (Instant::now(), Backoff::default());
        while self.unsent() > 0 {
            if since.elapsed() > self.timeout {
                return Err(
                    self.abort(format!("a neighbour of rank {} stopped receiving", self.rank))
                );
            }
            let heard = self.poll()?;
            if self.unsent() > 0 {
                backoff.pause(heard);
            }
        }
        self.round += 1;
        self.direct.retain(|message| message.round >= self.round);
        Ok(result)
    }

    /// Starts sending to one rank, which must take the message before the next collective ends.
    pub fn send(&mut self, to: usize, bytes: Vec<u8>) -> Result<()> {
        self.post(to, Kind::Direct, bytes)
    }

    /// A message that [`Link::poll`] has brought in, and its sender.
    pub fn take(&mut self) -> Option<(usize, Vec<u8>)> {
        let at = self.direct.iter().position(|message| message.round == self.round)?;
        self.direct.remove(at).map(|message| (message.peer, message.body))
    }

    /// The number of messages that are still on their way out.
    pub fn unsent(&self) -> usize {
        Arc::strong_count(&self.receipt) - 1
    }

    /// Advances transfers. Returns whether anything but heartbeats arrived.
    pub fn poll(&mut self) -> Result<bool> {
        if self.broken.is_none() && is_interrupted() {
            self.abort(format!("rank {} was interrupted", self.rank));
        }
        let mut heard = false;
        while self.broken.is_none() {
            let received = self.hub.lock().receive(self.channel);
            let Some(message) = received.map_err(|error| self.abort(error.0))? else {
                return Ok(heard);
            };
            self.last_heard.insert(message.peer, Instant::now());
            heard |= message.kind != Kind::Heartbeat;
            match message.kind {
                Kind::Up | Kind::Down => {
                    self.parts.insert((message.peer, message.kind, message.round), message.body);
                }
                Kind::Direct if message.round >= self.round => self.direct.push_back(message),
                Kind::Direct | Kind::Heartbeat => {}
                Kind::Goodbye => drop(self.departed.insert(message.peer, message.round)),
                Kind::Abort => {
                    drop(self.abort(String::from_utf8_lossy(&message.body).into_owned()))
                }
            }
        }
        self.broken.clone().map_or(Ok(heard), Err)
    }

    /// Renews this rank's deadline with its neighbours. Call it often; it sends rarely.
    pub fn heartbeat(&mut self) {
        if self.last_beat.elapsed() >= (self.timeout / 8).min(Duration::from_secs(1)) {
            self.last_beat = Instant::now();
            self.tell_neighbours(Kind::Heartbeat, &[]);
        }
    }

    /// Starts every deadline again.
    pub fn renew(&mut self) {
        self.renewed = Instant::now();
    }

    /// Fails if `peer`, awaited from `since`, has left or has been silent for too long.
    pub fn check(&mut self, peer: usize, since: Instant) -> Result<()> {
        let since = since.max(self.renewed);
        let has_left = self.departed.get(&peer).is_some_and(|&round| round <= self.round);
        if has_left {
            return Err(self.abort(format!("rank {peer} left the job without making this call")));
        }
        let is_lost = self.hub.lock().has_lost(self.channel, peer);
        if is_lost {
            return Err(self.abort(format!("rank {peer} has died, or its connection broke")));
        }
        if self.last_heard.get(&peer).map_or(since, |&heard| heard.max(since)).elapsed()
            > self.timeout
        {
            return Err(self.abort(format!(
                "rank {peer} was silent for {:?}: it is dead or stuck, or did not make this call",
                self.timeout
            )));
        }
        Ok(())
    }

    /// As `check`, for the ranks whose heartbeats this one hears.
    pub fn check_neighbours(&mut self, since: Instant) -> Result<()> {
        self.children().chain(self.parent()).try_for_each(|peer| self.check(peer, since))
    }

    /// Breaks the channel on every rank.
    pub fn abort(&mut self, reason: String) -> CommError {
        if self.broken.is_none() {
            self.tell_neighbours(Kind::Abort, reason.as_bytes());
            self.hub.lock().transport.abandon();
        }
        self.broken.get_or_insert(CommError(reason)).clone()
    }

    fn parent(&self) -> Option<usize> {
        self.rank.checked_sub(1).map(|before| before / FAN_OUT)
    }

    fn children(&self) -> std::ops::Range<usize> {
        Self::children_of(self.rank, self.size)
    }

    /// The ranks that send their parts of a collective to `rank`.
    pub fn children_of(rank: usize, size: usize) -> std::ops::Range<usize> {
        let first = rank * FAN_OUT + 1;
        first..(first + FAN_OUT).min(size)
    }

    fn wait(
        &mut self,
        peer: usize,
        kind: Kind,
        since: Instant,
        serve: &mut dyn FnMut(&mut Self) -> Result<bool>,
    ) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let heard = self.poll();
            // A result that arrived counts, even if a later call has since broken the channel.
            if let Some(part) = self.parts.remove(&(peer, kind, self.round)) {
                return Ok(part);
            }
            let busy = heard? | serve(self)?;
            self.check(peer, since)?;
            // This child may only be waiting for something that a later, lost one holds.
            for later in self.children().filter(|&child| kind == Kind::Up && child > peer) {
                if !self.parts.contains_key(&(later, kind, self.round)) {
                    self.check(later, since)?;
                }
            }
            self.heartbeat();
            backoff.pause(busy);
        }
    }

    fn post(&mut self, peer: usize, kind: Kind, body: Vec<u8>) -> Result<()> {
        let message = Message { peer, kind, round: self.round, body };
        let sent = self.hub.lock().send(self.channel, message, Some(self.receipt.clone()));
        sent.map_err(|error| self.abort(error.0))
    }

    /// A neighbour that cannot be told finds out by its own deadline.
    fn tell_neighbours(&self, kind: Kind, body: &[u8]) {
        let mut hub = self.hub.lock();
        for peer in self.children().chain(self.parent()) {
            let message = Message { peer, kind, round: self.round, body: body.to_vec() };
            hub.send(self.channel, message, None).ok();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.broken.is_none() {
            self.tell_neighbours(Kind::Goodbye, &[]);
        }
    }
}

/// Sleeps for a small fraction of the time already spent idle, so that short waits end promptly
/// and long ones cost almost no CPU.
#[derive(Default)]
pub struct Backoff {
    idle_since: Option<Instant>,
}

impl Backoff {
    /// Call between polls.
    pub fn pause(&mut self, found_work: bool) {
        if found_work {
            self.idle_since = None;
            return;
        }
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle < Duration::from_micros(50) {
            std::thread::yield_now();
        } else {
            std::thread::sleep((idle / 16).min(Duration::from_millis(2)));
        }
    }
}
