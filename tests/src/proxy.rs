//! An HTTP proxy on loopback that records requests, and makes them fail as a network or a busy server would.

use std::io::{BufRead, BufReader, Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::bucket::Access;

#[derive(Debug, Clone)]
pub struct Request {
    /// Counted from 0.
    pub number: usize,
    /// Such as `PUT /bucket/key?partNumber=1`.
    pub line: String,
    pub body_len: usize,
}

impl Request {
    pub fn is(&self, method: &str, part: &str) -> bool {
        self.line.starts_with(method) && self.line.contains(part)
    }
}

/// What becomes of a request.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Pass,
    /// The proxy answers itself, with this status and body.
    Answer(u16, String),
    /// The connection drops before the server has seen it.
    Drop,
    /// The server carries it out, and the connection drops before the reply.
    LoseReply,
    /// The connection drops in the middle of the reply.
    CutReply,
    /// A reply of more than 1 MiB takes this long, and arrives steadily.
    Trickle(Duration),
}

impl Fate {
    pub fn busy() -> Self {
        Self::Answer(
            503,
            "<Error><Code>SlowDown</Code><Message>Reduce your rate</Message></Error>".into(),
        )
    }
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    server: u16,
    hook: Box<dyn Fn(&Request) -> Fate + Send + Sync>,
    requests: Mutex<Vec<Request>>,
    has_ended: AtomicBool,
}

impl Proxy {
    /// `hook` may block.
    pub fn start(server: u16, hook: impl Fn(&Request) -> Fate + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, (requests, has_ended)) =
            (listener.local_addr().unwrap().port(), Default::default());
        let shared = Arc::new(Shared { server, hook: Box::new(hook), requests, has_ended });
        let proxy = Self { port, shared: shared.clone() };
        std::thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.has_ended.load(SeqCst))
            {
                let shared = shared.clone();
                std::thread::spawn(move || shared.serve(client).ok());
            }
        });
        proxy
    }

    pub fn access(&self) -> Access {
        Access::to(self.port)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub fn count(&self, method: &str, part: &str) -> usize {
        self.requests().iter().filter(|it| it.is(method, part)).count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

impl Shared {
    /// One request for each connection.
    fn serve(&self, mut client: TcpStream) -> Result<()> {
        let mut reader = BufReader::new(&client);
        let lines = (&mut reader).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some((line, _)) = head.first().and_then(|it| it.rsplit_once(' ')) else {
            return Ok(());
        };
        let len = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; len.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let request = {
            let mut requests = self.requests.lock().unwrap();
            let request =
                Request { number: requests.len(), line: line.into(), body_len: body.len() };
            requests.push(request.clone());
            request
        };
        let fate = (self.hook)(&request);
        match &fate {
            Fate::Drop => return Ok(()),
            Fate::Answer(status, text) => {
                let head = format!(
                    "HTTP/1.1 {status} X\r\netag: \"0\"\r\nconnection: close\r\ncontent-length: {}",
                    text.len()
                );
                let text = if request.is("HEAD", "") { "" } else { text };
                return client.write_all(format!("{head}\r\n\r\n{text}").as_bytes());
            }
            _ => {}
        }
        let (mut server, mut reply) = (TcpStream::connect(("127.0.0.1", self.server))?, Vec::new());
        server.set_nodelay(true)?;
        server.write_all((head.join("\r\n") + "\r\nconnection: close\r\n\r\n").as_bytes())?;
        // A server that refuses a request may not wait for its body.
        server.write_all(&body).and_then(|()| server.read_to_end(&mut reply)).ok();
        if let (Fate::Trickle(time), true) = (&fate, reply.len() > 1 << 20) {
            return reply.chunks(reply.len() / 64).try_for_each(|piece| {
                std::thread::sleep(*time / 64);
                client.write_all(piece)
            });
        }
        client.write_all(match fate {
            Fate::LoseReply => &[],
            Fate::CutReply => &reply[..reply.len() * 3 / 4],
            _ => &reply,
        })
    }
}
