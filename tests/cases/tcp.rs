//! The TCP transport when its connections break, and when it has many peers.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use shardkeep_comm::{Backoff, Channel, Link};

use crate::communicators::{each, listening};

const TIMEOUT: Duration = Duration::from_secs(120);

/// Passes connections on to `server`, and cuts each direction after a seeded number of bytes.
fn unreliable(server: SocketAddr, seed: u64, cuts: Arc<AtomicUsize>) -> SocketAddr {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (address, mut random) = (listener.local_addr().unwrap(), fastrand::Rng::with_seed(seed));
    let pass = move |from: &TcpStream, to: &TcpStream, most: u64| {
        let (from, mut to, cuts) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), cuts.clone());
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let passed = std::io::copy(&mut (&from).take(most), &mut to);
            cuts.fetch_add(usize::from(passed.is_ok_and(|it| it == most)), SeqCst);
            to.flush().ok();
            for end in [from, to] {
                end.shutdown(Shutdown::Both).ok();
            }
        });
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // The rank has ended, and now this port refuses as its own does.
            let Ok(upstream) = TcpStream::connect(server) else { return };
            pass(&client, &upstream, random.u64(1..200_000));
            pass(&upstream, &client, random.u64(1..100));
        }
    });
    address
}

/// Every rank sends `count` messages to every other, and checks that it gets each exactly once.
fn all_to_all(channel: &Channel, count: usize, len: usize) {
    let (rank, size, mut link) = (channel.rank(), channel.size(), channel.lock(TIMEOUT).unwrap());
    let message = |from: usize, to: usize, number: usize| {
        let mut random = fastrand::Rng::with_seed(((from * size + to) * count + number) as u64);
        Vec::from_iter((0..random.usize(..len)).map(|_| random.u8(..)))
    };
    let peers = || (0..size).filter(|&peer| peer != rank);
    for (number, peer) in (0..count).flat_map(|number| peers().map(move |peer| (number, peer))) {
        link.send(peer, message(rank, peer, number)).unwrap();
    }
    let (mut received, mut backoff) = (vec![0; size], Backoff::default());
    let started = std::time::Instant::now();
    while peers().any(|peer| received[peer] < count) {
        assert!(started.elapsed() < TIMEOUT, "rank {rank} has only {received:?}");
        backoff.pause(link.poll().unwrap());
        while let Some((peer, bytes)) = link.take(|_| true) {
            assert!(bytes == message(peer, rank, received[peer]));
            received[peer] += 1;
        }
    }
    let nothing_more = &mut |link: &mut Link| {
        assert_eq!(link.take(|_| true), None);
        Ok(false)
    };
    link.reduce(|_| Vec::new(), nothing_more).unwrap();
}

#[test]
fn each_message_arrives_once_however_often_connections_break() {
    let ((ranks, addresses), cuts) = (listening(3), Arc::new(AtomicUsize::new(0)));
    let relays =
        Vec::from_iter((0..).zip(addresses).map(|(seed, it)| unreliable(it, seed, cuts.clone())));
    let channels =
        ranks.into_iter().enumerate().map(|(rank, it)| it.join(rank, relays.clone(), [7; 16]));
    each(channels.collect(), |channel| (0..4).for_each(|_| all_to_all(&channel, 30, 40_000)));
    assert!(cuts.load(SeqCst) > 100, "{cuts:?}");
}

#[test]
fn a_rank_that_knows_only_its_neighbours_reaches_more_peers_than_it_has_sockets() {
    const SIZE: usize = 80;
    let (ranks, addresses) = listening(SIZE);
    let addresses = &addresses;
    std::thread::scope(|scope| {
        for (rank, listening) in ranks.into_iter().enumerate() {
            scope.spawn(move || {
                let known =
                    Vec::from_iter(Link::neighbours_of(rank, SIZE).map(|it| (it, addresses[it])));
                let channel = listening.meet((rank, SIZE), &known, [7; 16], TIMEOUT).unwrap();
                let (mut link, last) = (channel.lock(TIMEOUT).unwrap(), SIZE - 1);
                let peers = if rank == last { 0..last } else { last..SIZE };
                peers.clone().for_each(|peer| link.send(peer, vec![rank as u8]).unwrap());
                let (mut heard, mut backoff) = (Vec::new(), Backoff::default());
                let started = std::time::Instant::now();
                while heard.len() < peers.len() && started.elapsed() < TIMEOUT {
                    backoff.pause(link.poll().unwrap());
                    heard.extend(std::iter::from_fn(|| link.take(|_| true)));
                }
                heard.sort();
                assert_eq!(heard, Vec::from_iter(peers.map(|peer| (peer, vec![peer as u8]))));
                link.reduce(|_| Vec::new(), &mut |_| Ok(false)).unwrap();
            });
        }
    });
}
