//! What every communicator must do. Each case runs on every rank.

use std::time::{Duration, Instant};

use shardkeep_comm::{Backoff, Channel, CommError, Link};

const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(1500);

fn concatenate(link: &mut Link, mine: Vec<u8>) -> Result<Vec<u8>, CommError> {
    link.reduce(|parts| [mine, parts.concat()].concat(), &mut |_| Ok(false))
}

/// The cases that leave the communicator usable.
pub fn all_healthy(comm: &Channel) {
    collectives_reach_every_rank_in_order(comm);
    large_results_arrive_while_the_sender_is_away(comm);
    direct_messages_stay_in_their_round(comm);
    forks_do_not_meet(comm);
    a_working_rank_outlasts_the_timeout(comm);
}

fn collectives_reach_every_rank_in_order(comm: &Channel) {
    for round in 0..20 {
        let mut all =
            concatenate(&mut comm.lock(PATIENT).unwrap(), vec![comm.rank() as u8 + round]).unwrap();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(round..round + comm.size() as u8));
    }
}

fn large_results_arrive_while_the_sender_is_away(comm: &Channel) {
    let mine = if comm.rank() == comm.size() - 1 { vec![7; 3 << 20] } else { Vec::new() };
    let mut link = comm.lock(PATIENT).unwrap();
    assert!(concatenate(&mut link, mine).unwrap() == vec![7; 3 << 20]);
    assert_eq!(link.unsent(), 0);
}

fn direct_messages_stay_in_their_round(comm: &Channel) {
    let (rank, size, mut link) = (comm.rank(), comm.size(), comm.lock(PATIENT).unwrap());
    for (round, len) in [0, 1, 100_000, 5].into_iter().enumerate() {
        link.send((rank + 1) % size, vec![round as u8; len]).unwrap();
        let mut backoff = Backoff::default();
        let message = loop {
            backoff.pause(link.poll().unwrap());
            if let Some(message) = link.take(|_| true) {
                break message;
            }
        };
        assert!(message == ((rank + size - 1) % size, vec![round as u8; len]));
        concatenate(&mut link, Vec::new()).unwrap();
    }
}

fn forks_do_not_meet(comm: &Channel) {
    let fork = Channel::on(comm.lock(PATIENT).unwrap().fork("background"));
    let repeat = |comm: &Channel, byte: u8| {
        for _ in 0..20 {
            assert_eq!(
                concatenate(&mut comm.lock(PATIENT).unwrap(), vec![byte]).unwrap(),
                vec![byte; comm.size()]
            );
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| repeat(&fork, 1));
        repeat(comm, 2);
    });
}

fn a_working_rank_outlasts_the_timeout(comm: &Channel) {
    concatenate(&mut comm.lock(PATIENT).unwrap(), Vec::new()).unwrap();
    let (mut link, started) = (comm.lock(HASTY).unwrap(), Instant::now());
    while comm.rank() == comm.size() - 1 && started.elapsed() < 2 * HASTY {
        link.heartbeat();
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(concatenate(&mut link, vec![1]).unwrap().len(), comm.size());
}

/// The last rank does `absence` in place of a collective. Returns the other ranks' error.
pub fn the_last_rank_is_absent(comm: Channel, absence: impl FnOnce(Channel)) -> Option<CommError> {
    concatenate(&mut comm.lock(PATIENT).unwrap(), Vec::new()).unwrap();
    if comm.rank() == comm.size() - 1 {
        absence(comm);
        return None;
    }
    // The news may come before this call does.
    let error =
        comm.lock(HASTY).and_then(|mut link| concatenate(&mut link, Vec::new())).unwrap_err();
    assert!(comm.lock(PATIENT).is_err(), "a broken communicator is still usable");
    Some(error)
}
