//! One rank of an MPI test. The arguments are a case and, for some, a folder.

use std::path::Path;
use std::time::Duration;

use mpi::traits::{Communicator as _, CommunicatorCollectives, Destination, Source};
use shardkeep::{Communicator, Layout, Region, State};
use shardkeep_tests::scenarios::{Host, Memory};
use shardkeep_tests::{conformance, numbered, rows};

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let folder = || Path::new(&arguments[1]);
    let each_seed = |scenario: fn(&Communicator, u64, &Path)| {
        let comm = Communicator::mpi().unwrap();
        (0..12).for_each(|seed| scenario(&comm, seed, &folder().join(seed.to_string())));
    };
    match arguments[0].as_str() {
        "conformance" => conformance::all_healthy(&shardkeep_comm::Channel::mpi().unwrap()),
        "silent" => absent(|_comm| std::thread::sleep(Duration::from_secs(60))),
        "leave" => absent(drop),
        "save" => each_seed(|comm, seed, path| Host.save(comm, seed, path)),
        "load" => each_seed(|comm, seed, path| Host.load(comm, seed, path)),
        "exchange" => each_seed(|comm, seed, _| Host.exchange(comm, seed)),
        "adopt" => adopt(folder()),
        "huge" => huge(),
        "fail-early" => fail_early().unwrap_or_else(|mistake| {
            eprintln!("{mistake}");
            std::process::exit(4)
        }),
        "bad-buffer" => bad_buffer(folder()),
        other => panic!("no case {other}"),
    }
    println!("passed");
}

fn absent(absence: fn(shardkeep_comm::Channel)) {
    if let Some(error) =
        conformance::the_last_rank_is_absent(shardkeep_comm::Channel::mpi().unwrap(), absence)
    {
        println!("{error}");
        // The launcher ends the job at the first exit, so the others need time to print.
        std::thread::sleep(Duration::from_secs(2));
        std::process::exit(3);
    }
}

/// Two halves of a single-threaded job checkpoint separately, with a message of the job's in flight.
fn adopt(folder: &Path) {
    let universe = mpi::initialize().unwrap();
    let colour = universe.world().rank() % 2;
    let half = universe.world().split_by_color(mpi::topology::Color::with_value(colour)).unwrap();
    let comm = Communicator::adopt(&half).unwrap();
    if half.rank() == 0 {
        half.process_at_rank(1).send(&77);
    }
    let path = folder.join(colour.to_string());
    Host.save(&comm, colour as u64, &path);
    Host.load(&comm, colour as u64, &path);
    if half.rank() == 1 {
        assert_eq!(half.process_at_rank(0).receive::<i32>().0, 77);
    }
    half.barrier();
    drop((half, universe));
    let error = shardkeep::save(&comm, &State::new(), &path).unwrap_err();
    assert!(error.to_string().contains("finalized"), "{error}");
}

/// One shard is longer than an MPI count can say.
fn huge() {
    const WORDS: usize = (1 << 28) + 1;
    let comm = Communicator::mpi().unwrap();
    let own = if comm.rank() == 1 { WORDS } else { 0 };
    let (mut words, layout) =
        (Vec::from_iter(0..own as u64), Layout::boxes([Region::new([0], [own * 8])]));
    let mut state = State::new();
    state.tensor("huge", bytemuck::cast_slice::<_, u8>(&words), [WORDS * 8], &layout);
    let tree = shardkeep::gather(&comm, &state, 0).unwrap();
    if let Some(tree) = &tree {
        let gathered: &[u64] = bytemuck::cast_slice(tree.tensor("huge").unwrap().bytes());
        assert!(gathered.iter().copied().eq(0..WORDS as u64));
    }
    words.fill(0);
    let mut state = State::new();
    state.tensor("huge", bytemuck::cast_slice_mut::<_, u8>(&mut words), [WORDS * 8], &layout);
    shardkeep::scatter(&comm, tree.as_ref(), &mut state, 0).unwrap();
    assert!(words.iter().copied().eq(0..own as u64));
}

fn bad_buffer(folder: &Path) {
    let comm = Communicator::mpi().unwrap();
    let good = numbered(&rows(&comm), &[9, 2], comm.rank());
    let save = |buffer: &[f32]| {
        shardkeep::save(&comm, State::new().tensor("weight", buffer, [9, 2], rows(&comm)), folder)
    };
    println!("{}", save(if comm.rank() == 2 { &good[1..] } else { &good }).unwrap_err());
    save(&good).unwrap();
}

/// Rank 1 returns an error while rank 0 waits in a barrier of the job's own.
fn fail_early() -> Result<(), &'static str> {
    let comm = Communicator::mpi().unwrap();
    drop(Communicator::mpi().unwrap());
    if comm.rank() == 1 {
        return Err("a mistake of the job's own");
    }
    mpi::topology::SimpleCommunicator::world().barrier();
    Ok(())
}
