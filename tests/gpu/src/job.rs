//! A case's ranks: processes that share a working folder, and talk over TCP on this host.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::{Duration, Instant};

use shardkeep::Communicator;
use shardkeep_comm::Listening;

const DEADLINE: Duration = Duration::from_secs(300);
const PLACE: &str = "GPU_SUITE_RANK";

/// Returns whether all ranks succeeded.
pub fn run(case: &str, size: usize) -> bool {
    let (folder, started) = (tempfile::tempdir().unwrap(), Instant::now());
    let start = |rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .arg(case)
            .env(PLACE, format!("{rank} {size}"))
            .current_dir(folder.path())
            .spawn()
            .unwrap()
    };
    let (mut ranks, mut is_well) = (Vec::from_iter((0..size).map(start)), true);
    while is_well && !ranks.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
        ranks.retain_mut(|rank| {
            rank.try_wait().unwrap().inspect(|status| is_well &= status.success()).is_none()
        });
        is_well &= started.elapsed() < DEADLINE;
    }
    for mut rank in ranks {
        rank.kill().and_then(|()| rank.wait()).unwrap();
    }
    is_well
}

/// This process's communicator, if it is a rank.
pub fn join() -> Option<Communicator> {
    let place = std::env::var(PLACE).ok()?;
    let [rank, size] =
        <[&str; 2]>::from(place.split_once(' ')?).map(|it| it.parse::<usize>().unwrap());
    let listening = Listening::at(Ipv4Addr::LOCALHOST.into()).unwrap();
    std::fs::write(format!("address-{rank}"), format!("{}\n", listening.address().unwrap()))
        .unwrap();
    let address = |rank| loop {
        match std::fs::read_to_string(format!("address-{rank}"))
            .unwrap_or_default()
            .strip_suffix('\n')
        {
            Some(address) => return address.parse().unwrap(),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    let channel = listening.join(rank, (0..size).map(address).collect(), [7; 16]);
    Some(shardkeep_core::Communicator::new(channel).into())
}
