//! Shared file systems: slow to answer, late to show files, and short of features.

use std::collections::HashMap;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardkeep::{Communicator, ErrorKind, Layout, Mesh, Options, Retention, State};
use shardkeep_store::{Medium, Store};
use shardkeep_tests::below::prune;
use shardkeep_tests::process::finish;
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_demand, on_store, resumed};
use shardkeep_tests::{assert_says, everywhere, numbered, on_ranks, rows, scratch, shared_error};

use crate::{CLI, save_numbered, shardkeep};

const RUN: &str = "/run";

/// 2 MiB in `count` tensors, of the kinds that DDP, FSDP and HSDP have, and a value of each rank's.
struct Model(Vec<(String, [usize; 2], Layout, Vec<f32>)>, u64);

impl Model {
    fn new(comm: &Communicator, count: usize) -> Self {
        let hybrid =
            Layout::on(&Mesh::new([("replica", comm.size() / 2), ("shard", 2)])).split("shard", 0);
        let layouts = [rows(comm), everywhere(comm), hybrid, Layout::whole()];
        let tensor = |number: usize| {
            let (shape, layout) = ([64, (8 << 10) / count], layouts[number % 4].clone());
            let content = numbered(&layout, &shape, comm.rank());
            (format!("t{number}"), shape, layout, content)
        };
        Self((0..count).map(tensor).collect(), comm.rank() as u64)
    }

    fn state(&mut self) -> State<'_> {
        let mut state = State::new();
        for (name, shape, layout, content) in &mut self.0 {
            state.tensor(&*name, content, *shape, &*layout);
        }
        state.rng("rng", &mut self.1, |seed| seed);
        state
    }
}

/// The requests of a save, a resume on as many ranks, one on half as many, and a prune.
fn requests(size: usize, tensors: usize) -> [usize; 4] {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let slow = SimulatedStore::default().on(Medium::Network).with_hook(move |_, _| {
        counter.fetch_add(1, SeqCst);
        std::thread::sleep(Duration::from_millis(20));
        Fate::Fine
    });
    let options = on_store(&slow);
    let save = |step| {
        on_ranks(size, |comm| {
            options.save(comm, &Model::new(comm, tensors).state(), format!("{RUN}/step-{step}"))
        })
    };
    let resume = |size| {
        on_ranks(size, |comm| {
            let mut model = Model::new(comm, tensors);
            model.0.iter_mut().for_each(|tensor| tensor.3.fill(-1.0));
            options
                .checkpointer(comm, RUN, on_demand(), Retention::new())?
                .resume(&mut model.state())?;
            assert!(model.0 == Model::new(comm, tensors).0);
            Ok(())
        })
    };
    let prune = || on_ranks(1, |_| prune(&options, RUN, &Retention::new().keep_last(1)));
    save(1);
    let jobs: [&dyn Fn() -> usize; 4] =
        [&|| save(2).len(), &|| resume(size).len(), &|| resume(size / 2).len(), &|| prune().len()];
    let counts = jobs.map(|job| {
        count.store(0, SeqCst);
        job();
        count.load(SeqCst)
    });
    println!("{size} ranks, {tensors} tensors: save, resume, resume on half, prune: {counts:?}");
    counts
}

#[test]
fn requests_grow_with_the_ranks_and_not_with_their_square_or_the_tensors() {
    for (size, tensors) in [(4, 16), (4, 4096), (16, 256), (64, 256)] {
        // A prune opens each file of the checkpoint that stays, and removes each of the other.
        let most = [25 + 5 * size, 20 + 9 * size, 20 + 9 * size, 21 + 2 * size];
        let counts = requests(size, tensors);
        assert!(
            counts.iter().zip(most).all(|(count, most)| *count <= most),
            "{counts:?} exceed {most:?}"
        );
    }
}

/// The files as a host sees them that misses each one the first `misses` times that it looks.
fn lagging(store: &SimulatedStore, misses: usize, lags: fn(&Path) -> bool) -> Options {
    let looks = Mutex::new(HashMap::<PathBuf, usize>::new());
    on_store(&store.on(Medium::Network).with_hook(move |operation, path| {
        let mut looks = looks.lock().unwrap();
        let looks = looks.entry(path.to_owned()).or_default();
        *looks += usize::from(operation == Operation::Open);
        if operation == Operation::Open && lags(path) && *looks <= misses {
            Fate::Fail(NotFound)
        } else {
            Fate::Fine
        }
    }))
}

#[test]
fn a_file_that_shows_late_is_waited_for() {
    let store = SimulatedStore::default();
    let host =
        |comm: &Communicator| lagging(&store, if comm.rank() == 0 { 0 } else { 5 }, |_| true);
    on_ranks(3, |comm| host(comm).save(comm, &Trainee::small(comm).at(1), "/run/step-1"));
    on_ranks(3, |comm| host(comm).save(comm, &Trainee::small(comm).at(2), "/run/step-2"));
    let found = on_ranks(2, |comm| {
        Ok(resumed(&host(comm), comm, RUN.as_ref(), &Retention::new())?.1.whole())
    });
    assert_eq!(found, [2; 2]);
}

#[test]
fn a_file_that_never_shows_is_damage_only_if_rank_0_lacks_it_too() {
    let store = SimulatedStore::default();
    on_ranks(2, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/run/step-1"));
    let resume = |comm: &Communicator| {
        let misses = if comm.rank() == 0 { 0 } else { usize::MAX };
        let options =
            lagging(&store, misses, |path| path.extension().is_some_and(|it| it == "data"));
        resumed(&options.timeout(Duration::from_secs(3)), comm, RUN.as_ref(), &Retention::new())
            .map(drop)
    };
    assert_says(
        shared_error(2, resume),
        &["the ranks do not share the folder", "rank 1 cannot see rank-00001"],
    );
    assert_eq!(store.files().len(), 3);
    store.remove(store.files().last().unwrap()).unwrap();
    assert_eq!(shared_error(2, resume).kind(), ErrorKind::Corrupt);
}

#[test]
fn a_rename_whose_reply_is_lost_still_commits() {
    let store = SimulatedStore::default().with_hook(|operation, _| {
        if operation == Operation::Rename { Fate::FailLate(NotFound) } else { Fate::Fine }
    });
    on_ranks(2, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/a"));
    assert_eq!(on_store(&store).read("/a").unwrap().value("version"), Ok(1));
}

#[test]
fn a_file_system_may_refuse_direct_io_links_and_folder_syncs() {
    let folder = scratch();
    let (here, library) = (folder.path(), folder.path().join("refusals.so"));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/refusals.c");
    finish(
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl"),
    )
    .expect(0);
    save_numbered(&Options::new(), 1, &[5 << 20], &here.join("a"));
    for direct in ["open", "transfer"] {
        let run = |line: &str| {
            let mut command = Command::new(CLI);
            command.current_dir(here).args(line.split_whitespace());
            finish(command.env("LD_PRELOAD", &library).env("REFUSE_DIRECT", direct))
                .expect(0)
                .stderr
        };
        let lines = [
            "import a run/step-1 --overwrite --compression none --verify",
            "import a run/step-2 --overwrite --compression none",
            "prune run --keep-last 1",
            "export run b.safetensors --overwrite",
        ];
        let refused = lines.map(run).concat();
        assert_says(
            &refused,
            &[&format!("refused direct {direct}"), "refused folder sync", "refused stale"],
        );
        assert!(!refused.contains("refused link"));
        shardkeep(here, "diff a b.safetensors").expect(0);
    }
}
