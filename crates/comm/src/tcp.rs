//! The transport over TCP, for jobs whose own library is used only to exchange the ranks' addresses.
//!
//! A rank connects to another when it first sends to it. Each connection runs one way, so a sender
//! never closes with unread input, which would reset the connection and lose its last messages.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::channel::Channel;
use crate::error::{CommError, Result};
use crate::transport::{OutgoingMessage, Transport};

/// The job's secret. A connection's first message is this, and then the sender's rank.
pub type Token = [u8; 16];

const GREETING_BYTES: usize = size_of::<Token>() + 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A rank that listens on a port, and does not know the other ranks' addresses yet.
pub struct Listening(TcpListener);

impl Listening {
    /// Takes a free port at `host`.
    pub fn at(host: IpAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((host, 0))?;
        // The backlog is large because all ranks may connect to the root of a scatter at once.
        rustix::net::listen(&listener, i32::MAX)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    /// Where the other ranks reach it.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Becomes `rank` of the ranks at `addresses`, which all have the same `token`.
    pub fn join(self, rank: usize, addresses: Vec<SocketAddr>, token: Token) -> Channel {
        let (size, listener) = (addresses.len(), self.0);
        let (outgoing, incoming, arrived, closed) = Default::default();
        let tcp = Tcp { rank, addresses, token, listener, outgoing, incoming, arrived, closed };
        Channel::new(rank, size, Box::new(tcp))
    }
}

struct Tcp {
    rank: usize,
    addresses: Vec<SocketAddr>,
    token: Token,
    listener: TcpListener,
    /// `None` once the connection has failed.
    outgoing: HashMap<usize, Option<Outgoing>>,
    incoming: Vec<Incoming>,
    arrived: VecDeque<(usize, Vec<u8>)>,
    /// Ranks whose connection to this one has been read to its end.
    closed: HashSet<usize>,
}

/// On the wire, each message follows its length in 4 bytes.
struct Outgoing {
    socket: TcpStream,
    queue: VecDeque<OutgoingMessage>,
    /// How much of the first message has been sent, its length included.
    sent: usize,
}

struct Incoming {
    socket: TcpStream,
    /// `None` until the greeting, with the token and the rank, has arrived.
    peer: Option<usize>,
    head: Vec<u8>,
    body: Vec<u8>,
}

impl Outgoing {
    fn flush(&mut self) -> io::Result<()> {
        while let Some(message) = self.queue.front() {
            let head = (message.bytes.len() as u32).to_le_bytes();
            let mut parts = &mut [IoSlice::new(&head), IoSlice::new(&message.bytes)][..];
            IoSlice::advance_slices(&mut parts, self.sent);
            self.sent += self.socket.write_vectored(parts)?;
            if self.sent == head.len() + message.bytes.len() {
                self.queue.pop_front();
                self.sent = 0;
            }
        }
        Ok(())
    }
}

impl Incoming {
    /// The next message. If the read would block, the partial message is kept for the next call.
    fn read(&mut self) -> io::Result<Vec<u8>> {
        fill_to(&self.socket, &mut self.head, 4)?;
        let len = u32::from_le_bytes(self.head[..].try_into().expect("it is full")) as usize;
        if len > if self.peer.is_some() { OutgoingMessage::MAX_BYTES } else { GREETING_BYTES } {
            return Err(ErrorKind::InvalidData.into());
        }
        fill_to(&self.socket, &mut self.body, len)?;
        self.head.clear();
        Ok(std::mem::take(&mut self.body))
    }
}

fn fill_to(socket: &TcpStream, buffer: &mut Vec<u8>, len: usize) -> io::Result<()> {
    buffer.reserve_exact(len - buffer.len());
    socket.take((len - buffer.len()) as u64).read_to_end(buffer)?;
    if buffer.len() == len { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Sends as much as fits without blocking. A dead peer is reported by the rank that waits for it.
fn advance(connection: &mut Option<Outgoing>) {
    connection.take_if(|it| it.flush().is_err_and(|error| !is_transient(&error)));
}

impl Tcp {
    fn connect(&self, to: usize) -> io::Result<Outgoing> {
        let socket = TcpStream::connect_timeout(&self.addresses[to], CONNECT_TIMEOUT)?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let bytes = [&self.token[..], &(self.rank as u64).to_le_bytes()].concat();
        Ok(Outgoing {
            socket,
            queue: [OutgoingMessage { bytes, _in_flight: None }].into(),
            sent: 0,
        })
    }

    fn rank_in_greeting(&self, greeting: &[u8]) -> Option<usize> {
        let rank = u64::from_le_bytes(greeting.strip_prefix(&self.token)?.try_into().ok()?);
        usize::try_from(rank).ok().filter(|&rank| rank < self.addresses.len())
    }

    fn accept(&mut self) -> io::Result<()> {
        loop {
            match self.listener.accept() {
                Ok((socket, _)) => {
                    socket.set_nonblocking(true)?;
                    let (peer, head, body) = Default::default();
                    self.incoming.push(Incoming { socket, peer, head, body });
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return if is_transient(&error) { Ok(()) } else { Err(error) },
            }
        }
    }

    /// Reads all that has arrived on a connection. Returns whether it is still open.
    fn drain(&mut self, at: usize) -> bool {
        loop {
            match (self.incoming[at].read(), self.incoming[at].peer) {
                (Ok(message), Some(peer)) => self.arrived.push_back((peer, message)),
                (Ok(greeting), None) => match self.rank_in_greeting(&greeting) {
                    Some(peer) => self.incoming[at].peer = Some(peer),
                    None => return false,
                },
                (Err(error), _) if is_transient(&error) => return true,
                (Err(_), peer) => {
                    self.closed.extend(peer);
                    return false;
                }
            }
        }
    }

    fn receive(&mut self) -> io::Result<()> {
        self.accept()?;
        let mut sockets =
            Vec::from_iter(self.incoming.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN)));
        rustix::io::retry_on_intr(|| {
            rustix::event::poll(&mut sockets, Some(&Timespec::default()))
        })?;
        let ready =
            Vec::from_iter((0..sockets.len()).filter(|&at| !sockets[at].revents().is_empty()));
        for at in ready.into_iter().rev() {
            if !self.drain(at) {
                self.incoming.swap_remove(at);
            }
        }
        Ok(())
    }
}

impl Transport for Tcp {
    fn send(&mut self, to: usize, message: OutgoingMessage) -> Result<()> {
        if !self.outgoing.contains_key(&to) {
            // The entry stays `None` if connecting fails, so that it is not retried.
            self.outgoing.insert(to, None);
            let (rank, address) = (self.rank, self.addresses[to]);
            let connection = self.connect(to).map_err(|error| {
                CommError(format!("rank {rank} cannot reach rank {to} at {address}: {error}"))
            })?;
            self.outgoing.insert(to, Some(connection));
        }
        let connection = self.outgoing.get_mut(&to).expect("it was just inserted");
        if let Some(connection) = connection {
            connection.queue.push_back(message);
        }
        advance(connection);
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<(usize, Vec<u8>)>> {
        self.outgoing.values_mut().for_each(advance);
        if self.arrived.is_empty() {
            let rank = self.rank;
            self.receive()
                .map_err(|error| CommError(format!("rank {rank} cannot receive: {error}")))?;
        }
        Ok(self.arrived.pop_front())
    }

    fn has_lost(&self, peer: usize) -> bool {
        self.arrived.is_empty() && self.closed.contains(&peer)
    }
}
