//! Background saves, on a store that can be stalled.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use shardkeep::{Buffer, Communicator, ErrorKind, Layout, Options, State};
use shardkeep_tests::model::{Shards, assert_tree_is};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_store};
use shardkeep_tests::{assert_says, on_ranks, random, rows, shared_error};

/// A store that does nothing until the flag is set.
fn stalled(store: &SimulatedStore) -> (Options, Arc<AtomicBool>) {
    let is_open = Arc::new(AtomicBool::new(false));
    let flag = is_open.clone();
    let hook = move |_, _: &_| {
        until(|| flag.load(SeqCst));
        Fate::Fine
    };
    (on_store(&store.with_hook(hook)), is_open)
}

fn until(condition: impl Fn() -> bool) {
    let is_met =
        (0..60_000).any(|_| condition() || (std::thread::sleep(Duration::from_millis(1)), false).1);
    assert!(is_met, "it did not happen within a minute");
}

fn version_at(store: &SimulatedStore, path: &str) -> u64 {
    let comm = Communicator::solo();
    let mut trainee = Trainee::small(&comm);
    on_store(store).load(&comm, &mut trainee.state(), path).unwrap();
    trainee.whole()
}

#[test]
fn the_state_may_change_at_once_and_the_save_commits_by_itself() {
    let (store, barrier) = (SimulatedStore::default(), Barrier::new(3));
    let (options, is_open) = stalled(&store);
    on_ranks(3, |comm| {
        let mut trainee = Trainee::small(comm);
        let pending = options.async_save(comm, &trainee.at(1), "/a")?;
        trainee.at(2);
        assert!(!pending.is_done());
        std::mem::forget(pending);
        shardkeep::all_gather(comm, &trainee.state())?;
        barrier.wait();
        is_open.store(true, SeqCst);
        until(|| on_store(&store).read("/a").is_ok());
        Ok(())
    });
    assert_eq!(version_at(&store, "/a"), 1);
}

#[test]
fn beginning_a_save_waits_for_no_other_rank() {
    let (store, has_begun) = (SimulatedStore::default(), AtomicBool::new(false));
    let reports = on_ranks(2, |comm| {
        until(|| comm.rank() == 1 || has_begun.load(SeqCst));
        let pending = on_store(&store).async_save(comm, &Trainee::small(comm).at(1), "/a")?;
        has_begun.store(true, SeqCst);
        pending.wait()
    });
    assert_eq!(
        (reports[1].phases[1].0, reports[1].raw_bytes, version_at(&store, "/a")),
        ("copy", 400, 1)
    );
}

#[test]
fn a_second_save_waits_for_the_first() {
    let (store, comm) = (SimulatedStore::default(), Communicator::solo());
    let ((options, is_open), mut trainee) = (stalled(&store), Trainee::small(&comm));
    let first = options.async_save(&comm, &trainee.at(1), "/a").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (std::thread::sleep(Duration::from_millis(100)), is_open.store(true, SeqCst))
        });
        let second = on_store(&store).async_save(&comm, &trainee.at(2), "/b").unwrap();
        assert!(first.is_done());
        second.wait().unwrap();
    });
    assert_eq!([version_at(&store, "/a"), version_at(&store, "/b")], [1, 2]);
}

#[test]
fn a_failure_reaches_every_rank_at_the_next_call_and_only_once() {
    let store = SimulatedStore::default();
    let full = store.with_hook(|operation, path| {
        match operation == Operation::Write && path.to_string_lossy().contains("rank-00002") {
            true => Fate::Fail(io::ErrorKind::StorageFull),
            false => Fate::Fine,
        }
    });
    for watchers in 0..3 {
        let error = shared_error(3, |comm| {
            let mut trainee = Trainee::small(comm);
            let pending = on_store(&full).async_save(comm, &trainee.at(1), "/a")?;
            assert!(comm.rank() >= watchers || pending.wait().is_err());
            let next = on_store(&store).async_save(comm, &trainee.at(2), "/b");
            on_store(&store).save(comm, &trainee.at(3), "/b").unwrap();
            next
        });
        assert_eq!(error.io_kind(), Some(io::ErrorKind::StorageFull));
        assert_says(error, &["a save to /a failed in the background", "rank 2"]);
    }
    on_ranks(3, |comm| {
        on_store(&full).async_save(comm, &Trainee::small(comm).at(1), "/a")?.wait().unwrap_err();
        on_store(&store).save(comm, &Trainee::small(comm).at(4), "/b")
    });
}

#[test]
fn one_ranks_bad_buffer_fails_every_ranks_save() {
    let options = on_store(&SimulatedStore::default());
    let error = shared_error(2, |comm| {
        options
            .async_save(
                comm,
                State::new().tensor("t", &vec![0u8; 1 + comm.rank()], [2], rows(comm)),
                "/a",
            )
            .unwrap()
            .wait()
    });
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert_says(error, &["rank 1: t: the buffer has 2 elements"]);
}

#[test]
fn a_deferred_tensor_is_saved_as_it_was_with_or_without_the_fence() {
    let (store, comm) = (SimulatedStore::default(), Communicator::solo());
    for fences in [true, false] {
        let ((options, is_open), mut weight, mut step) =
            (stalled(&store), Arc::new(vec![1u8; 9 << 20]), [1u8]);
        let mut state = State::new();
        state.tensor("weight", Buffer::deferred(&weight), [9 << 20], Layout::whole()).tensor(
            "step",
            &step,
            [1],
            Layout::whole(),
        );
        let pending = options.async_save(&comm, &state, "/a").unwrap();
        step[0] = 2;
        if fences {
            pending.fence();
            Arc::get_mut(&mut weight).expect("the save has let go").fill(2);
        } else {
            std::mem::forget(pending.clone());
            Arc::make_mut(&mut weight).fill(2);
            drop(weight);
        }
        is_open.store(true, SeqCst);
        pending.wait().unwrap();
        let tree = options.read("/a").unwrap();
        assert!(
            tree.tensor("weight").unwrap().bytes() == vec![1; 9 << 20]
                && tree.tensor("step").unwrap().bytes() != step
        );
    }
}

#[test]
fn any_layout_survives_the_copy_into_a_reused_buffer() {
    let options = on_store(&SimulatedStore::default());
    on_ranks(4, |comm| {
        for seed in 3000..3060 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (models, path) = (random::models(rng), format!("/{seed}"));
            let mut shards =
                Shards::filled(&models, &random::schemes(rng, &models, 4), comm.rank());
            let pending = options.async_save(comm, &shards.state(), &path)?;
            drop(shards);
            pending.wait()?;
            assert_tree_is(&options.read(path)?, &models);
        }
        Ok(())
    });
}
