//! A checkpoint as a folder among other files.

use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use shardkeep::{Communicator, Compression, ErrorKind, Options, State};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::on_store;
use shardkeep_tests::{assert_says, contents, on_ranks, scratch, shared_error};

use crate::{load_numbered, save_numbered, shardkeep};

#[test]
fn an_awkward_path_works_and_the_folder_can_move() {
    let folder = scratch();
    let (first, second) =
        (folder.path().join("my runs/été.v2/run[1]"), folder.path().join("moved"));
    save_numbered(&Options::new(), 2, &[9], &first);
    fs::rename(first, &second).unwrap();
    on_ranks(3, |comm| load_numbered(&Options::new(), comm, &[9], &second));
}

#[test]
fn overwriting_removes_our_old_files_and_no_others() {
    let folder = scratch();
    let foreign = ["notes.txt", "rank-00000.data", "rank-00000.1-xyz.data", "manifest.pb.bak"];
    let crashed = ["rank-00007.1-00000001.data", "manifest.1-00000001.pending"];
    foreign
        .iter()
        .chain(&crashed)
        .for_each(|name| fs::write(folder.path().join(name), "text").unwrap());
    save_numbered(&Options::new(), 4, &[9], folder.path());
    save_numbered(&Options::new(), 2, &[5], folder.path());
    let files = contents(folder.path());
    assert!(foreign.iter().all(|name| files[*name] == b"text"));
    assert_eq!(files.len(), foreign.len() + 3, "{:?}", files.keys());
    on_ranks(1, |comm| load_numbered(&Options::new(), comm, &[5], folder.path()));
}

#[test]
fn another_programs_manifest_is_not_replaced() {
    let folder = scratch();
    fs::write(folder.path().join("manifest.pb"), "someone else's").unwrap();
    assert_says(
        shared_error(2, |comm| shardkeep::save(comm, &State::new(), folder.path())),
        &["not a shardkeep manifest"],
    );
    assert_eq!(Vec::from_iter(contents(folder.path()).into_values()), [b"someone else's"]);
}

#[test]
fn a_path_that_cannot_be_a_checkpoint_is_explained() {
    let folder = scratch();
    let file = folder.path().join("file");
    fs::write(&file, "text").unwrap();
    assert_eq!(
        shared_error(2, |comm| shardkeep::save(comm, &State::new(), &file)).kind(),
        ErrorKind::Storage
    );
    for (path, words) in [
        (file.as_path(), "it is a file"),
        (folder.path(), "no manifest.pb"),
        (&file.with_file_name("gone"), "does not exist"),
    ] {
        let error = shared_error(2, |comm| shardkeep::load(comm, &mut State::new(), path));
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert_says(error, &[words]);
    }
}

#[test]
fn a_run_folder_stands_for_its_newest_finished_checkpoint() {
    let folder = scratch();
    for step in [900, 20, 1000] {
        save_numbered(
            &Options::new().step(step),
            2,
            &[4],
            &folder.path().join(format!("step-{step}")),
        );
    }
    fs::create_dir(folder.path().join("step-2000")).unwrap();
    assert_eq!(shardkeep::read(folder.path()).unwrap().step(), Some(1000));
    assert_says(
        shared_error(1, |comm| shardkeep::save(comm, &State::new(), folder.path())),
        &["is a run folder"],
    );

    let nested = folder.path().join("step-20/step-30");
    assert_says(
        shared_error(1, |comm| shardkeep::save(comm, &State::new(), &nested)),
        &["would hide"],
    );

    fs::write(folder.path().join("step-1000/manifest.pb"), "").unwrap();
    assert_eq!(shardkeep::read(folder.path()).unwrap_err().kind(), ErrorKind::Corrupt);
    let verdicts = shardkeep(folder.path(), "verify . --json").expect(1).json();
    assert_eq!(
        [0, 1, 2].map(|at| verdicts["checkpoints"][at]["ok"].as_bool().unwrap()),
        [true, true, false]
    );
}

#[test]
fn racing_writers_leave_one_whole_checkpoint() {
    let folder = scratch();
    let race = |writer: u64| {
        let save = |comm: Communicator| {
            shardkeep::save(&comm, State::new().per_rank_value("writer", &writer), folder.path())
        };
        let outcomes = (0..25).map(|_| Communicator::threads(2, save).remove(0));
        outcomes
            .filter(|it| {
                it.as_ref()
                    .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Superseded, "{error}"))
                    .is_ok()
            })
            .count()
    };
    let wins: usize = std::thread::scope(|scope| {
        [0, 1, 2].map(|it| scope.spawn(move || race(it))).map(|it| it.join().unwrap()).iter().sum()
    });
    let tree = shardkeep::read(folder.path()).unwrap();
    assert_eq!(
        tree.value_of::<u64>("writer", 0).unwrap(),
        tree.value_of::<u64>("writer", 1).unwrap()
    );
    assert!(wins > 0);
    assert_eq!(contents(folder.path()).len(), 3);
}

#[test]
fn large_files_round_trip_with_and_without_direct_io() {
    let (folder, shape) = (scratch(), [5001, 1237]);
    for (direct_io, compression) in [
        (true, Compression::None),
        (true, Compression::Zstd),
        (true, Compression::Auto),
        (false, Compression::Zstd),
    ] {
        let options = Options::new().direct_io(direct_io).compression(compression);
        let report = save_numbered(&options, 2, &shape, folder.path());
        assert!(compression != Compression::Zstd || report.stored_bytes < report.raw_bytes * 3 / 4);
        for direct_io in [true, false, true] {
            on_ranks(3, |comm| {
                load_numbered(&Options::new().direct_io(direct_io), comm, &shape, folder.path())
            });
        }
        shardkeep(folder.path(), "verify .").expect(0);
    }
}

#[test]
fn after_a_rollback_the_later_commit_is_the_newest_and_a_note_says_so() {
    let folder = scratch();
    for step in [1000, 500] {
        save_numbered(
            &Options::new().step(step),
            2,
            &[4],
            &folder.path().join(format!("step-{step}")),
        );
    }
    shardkeep(folder.path(), "reshard step-1000 step-1000 --world-size 3 --overwrite").expect(0);
    let tree = shardkeep::read(folder.path()).unwrap();
    assert_eq!(tree.step(), Some(500));
    assert_says(&tree.notes()[0], &["committed after step 1000"]);
}

#[test]
fn data_files_without_their_manifest_are_not_overwritten_unasked() {
    let folder = scratch();
    for name in ["a", "b"] {
        save_numbered(&Options::new(), 2, &[4], &folder.path().join(name));
    }
    fs::remove_file(folder.path().join("b/manifest.pb")).unwrap();
    assert_says(shardkeep(folder.path(), "import a b").expect(2).stderr, &["already exists"]);
    assert_says(
        shardkeep(folder.path(), "export a a --overwrite").expect(2).stderr,
        &["would hide"],
    );
}

#[test]
fn auto_compresses_for_a_slow_store() {
    // One write at a time, as on a device, so that more workers do not make it faster.
    let device = Mutex::new(());
    let slow = SimulatedStore::default().with_hook(move |operation, _| {
        if operation == Operation::Write {
            let _turn = device.lock().unwrap();
            std::thread::sleep(Duration::from_millis(300));
        }
        Fate::Fine
    });
    let report = save_numbered(&on_store(&slow).threads(1), 1, &[4096, 4096], "/a".as_ref());
    assert!(report.stored_bytes < report.raw_bytes * 3 / 4, "{report:?}");
}
