//! A power cut after every operation, and a failure of every operation, on the simulated store.
//!
//! Each test prints its counts.

use std::io::ErrorKind::{Other, StorageFull};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use shardkeep::{Communicator, ErrorKind, Result, Retention};
use shardkeep_tests::below::prune;
use shardkeep_tests::simulated::{Disk, Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_store, resumed};
use shardkeep_tests::{assert_says, on_ranks, shared_error};

const RUN: &str = "/runs/run";

/// Saves, each a step and a version, that come before the one under test; and that one.
type Scenario = (&'static str, &'static [(u64, u64)], (u64, u64));

const SCENARIOS: [Scenario; 3] = [
    ("a first save", &[], (10, 1)),
    ("a save and a prune", &[(10, 1)], (20, 2)),
    ("an overwrite", &[(10, 1)], (10, 2)),
];

/// A job that resumes, saves and keeps one checkpoint. Its ranks must agree on the outcome.
fn job(store: &SimulatedStore, size: usize, (step, version): (u64, u64)) -> Result<()> {
    let outcomes = Communicator::threads(size, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(store), &comm, Path::new(RUN), &Retention::new().keep_last(1))?;
        checkpointer.save(step, &trainee.at(version))?.wait().map(drop)
    });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

fn prepared(earlier: &[(u64, u64)]) -> SimulatedStore {
    let store = SimulatedStore::default();
    earlier.iter().for_each(|&save| job(&store, 2, save).unwrap());
    store
}

/// The version that a restart finds. Every checkpoint in the run must be whole.
fn restart(store: &SimulatedStore) -> u64 {
    let (comm, options) = (Communicator::solo(), on_store(store));
    let (_, trainee, resumed) = resumed(&options, &comm, Path::new(RUN), &Retention::new())
        .unwrap_or_else(|error| panic!("{error}\n{store:#?}"));
    assert_eq!(resumed.report.map_or(0, |report| report.notes.len()), 0, "{store:#?}");
    for saved in options.ls(RUN).unwrap_or_default() {
        options.read(saved.path).unwrap_or_else(|error| panic!("{error}\n{store:#?}"));
    }
    trainee.whole()
}

/// Saving again works, and clears away all that the accident left.
fn assert_recovers(store: &SimulatedStore, step: u64) {
    job(store, 1, (step, 9)).unwrap();
    let files = store.files();
    let in_steps = files.iter().filter(|path| path.parent() != Some(Path::new(RUN))).count();
    assert_eq!((restart(store), in_steps, files.len()), (9, 2, 3), "{files:#?}");
}

/// Nothing unsynced lasts, all of it does, and random parts do.
fn power_cuts(disk: &Disk, rng: &mut Rng, random: usize) -> Vec<SimulatedStore> {
    let extremes = [false, true].map(|survives| disk.after_power_cut(|| survives));
    extremes.into_iter().chain((0..random).map(|_| disk.after_power_cut(|| rng.bool()))).collect()
}

#[test]
fn a_power_cut_at_any_moment_leaves_the_old_checkpoint_or_the_new() {
    let rng = &mut Rng::with_seed(0);
    for (name, earlier, save) in SCENARIOS {
        let (store, old) = (prepared(earlier), earlier.last().map_or(0, |it| it.1));
        let history = store.record(|| job(&store, 2, save).unwrap());
        for (moment, disk) in history.iter().enumerate() {
            for store in power_cuts(disk, rng, 14) {
                let found = restart(&store);
                assert!(
                    found == save.1 || found == old && moment + 1 < history.len(),
                    "{name}, moment {moment}: version {found}"
                );
                assert_recovers(&store, save.0);
            }
        }
        println!("{name}: {} moments, {} power cuts", history.len(), 16 * history.len());
    }
}

#[test]
fn a_power_cut_while_clearing_up_after_a_kill_loses_nothing() {
    let (rng, mut cuts) = (&mut Rng::with_seed(1), 0);
    let prune_command = |store: &SimulatedStore| {
        prune(&on_store(store), RUN, &Retention::new().keep_last(1)).unwrap();
    };
    let next_job = |store: &SimulatedStore| job(store, 1, (30, 3)).unwrap();
    for (name, earlier, save) in &SCENARIOS[1..] {
        let store = prepared(earlier);
        for killed in store.record(|| job(&store, 2, *save).unwrap()) {
            for clear_up in [&prune_command as &dyn Fn(&SimulatedStore), &next_job] {
                let store = killed.after_kill();
                for store in store
                    .record(|| clear_up(&store))
                    .iter()
                    .flat_map(|disk| power_cuts(disk, rng, 2))
                {
                    assert_ne!(restart(&store), 0, "{name}");
                    cuts += 1;
                }
            }
        }
    }
    println!("{cuts} power cuts after a kill");
}

#[test]
fn any_failing_operation_leaves_the_old_checkpoint_or_the_new() {
    let fates = [Fate::Fail(StorageFull), Fate::Fail(Other), Fate::FailLate(Other)];
    let rng = &mut Rng::with_seed(2);
    for (name, earlier, save) in SCENARIOS {
        let (start, old) = (prepared(earlier).disk(), earlier.last().map_or(0, |it| it.1));
        let mut runs = 0;
        for (fate, lasts) in fates.into_iter().flat_map(|fate| [(fate, false), (fate, true)]) {
            for failing in 0.. {
                let (store, calls) = (start.after_kill(), Arc::new(AtomicUsize::new(0)));
                let counter = calls.clone();
                let faulty = store.with_hook(move |_, _| {
                    let call = counter.fetch_add(1, SeqCst);
                    if call == failing || lasts && call > failing { fate } else { Fate::Fine }
                });
                let outcome = job(&faulty, 2, save);
                if calls.load(SeqCst) <= failing {
                    break;
                }
                assert!(
                    outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Storage),
                    "{name}, call {failing}: {outcome:?}"
                );
                for store in power_cuts(&store.disk(), rng, 1).iter().chain([&store]) {
                    let found = restart(store);
                    assert!(
                        found == save.1 || found == old && outcome.is_err(),
                        "{name}, {fate:?} at call {failing}: version {found}"
                    );
                }
                assert_recovers(&store, save.0);
                runs += 1;
            }
        }
        println!("{name}: {runs} failures");
    }
}

#[test]
fn one_ranks_failing_store_is_every_ranks_error() {
    let store = SimulatedStore::default();
    on_ranks(4, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/a"));
    let error = shared_error(4, |comm| {
        let own = if comm.rank() == 2 {
            store.with_hook(|_, _| Fate::Fail(Other))
        } else {
            store.clone()
        };
        on_store(&own).load(comm, &mut Trainee::small(comm).state(), "/a")
    });
    assert_says(error, &["rank 2: cannot open"]);
}

#[test]
fn a_rank_whose_store_hangs_is_named_by_the_others() {
    let store = SimulatedStore::default();
    on_ranks(4, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/a"));
    let hanging = store.with_hook(|operation, path| {
        let hangs = operation == Operation::Write && path.to_string_lossy().contains("rank-00002");
        std::thread::sleep(Duration::from_secs(if hangs { 3 } else { 0 }));
        Fate::Fine
    });
    let options = on_store(&hanging).timeout(Duration::from_secs(2));
    let error = shared_error(4, |comm| options.save(comm, &Trainee::small(comm).at(2), "/a"));
    assert_says(error, &["rank 2 was silent"]);
    assert_eq!(on_store(&store).read("/a").unwrap().value("version"), Ok(1));
}
