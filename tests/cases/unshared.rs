//! Ranks that cannot see each other's folders.

use std::io::ErrorKind::StorageFull;
use std::path::Path;
use std::time::Duration;

use shardkeep::{Communicator, Compression, ErrorKind, Options, Retention};
use shardkeep_store::Store;
use shardkeep_tests::bucket::{Server, in_bucket};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_store, resumed};
use shardkeep_tests::{assert_says, on_ranks, shared_error};

/// Rank 0 has `store`, and any other rank fails if it so much as looks at a file.
fn through_first(store: &SimulatedStore, comm: &Communicator) -> Options {
    let none =
        SimulatedStore::default().with_hook(|operation, path| panic!("{operation:?} of {path:?}"));
    on_store(if comm.rank() == 0 { store } else { &none }).shared_folder(false)
}

fn loaded(
    options: &Options,
    comm: &Communicator,
    len: usize,
    path: &Path,
) -> shardkeep::Result<u64> {
    let mut trainee = Trainee::new(comm, len);
    options.load(comm, &mut trainee.state(), path).map(|_| trainee.whole())
}

#[test]
fn a_save_is_refused_before_anything_is_written() {
    for has_folder in [false, true] {
        let hosts = [(); 2].map(|()| SimulatedStore::default());
        on_ranks(1, |comm| on_store(&hosts[0]).save(comm, &Trainee::small(comm).at(1), "/a"));
        has_folder.then(|| hosts[1].make_folder("/a".as_ref()).unwrap());
        let before = hosts[0].files();
        let error = shared_error(4, |comm| {
            on_store(&hosts[comm.rank() / 2]).save(comm, &Trainee::small(comm).at(2), "/a")
        });
        assert_says(
            error,
            &["the ranks do not share the folder /a: rank 2 cannot see", "`shared_folder` off"],
        );
        assert_eq!(hosts.each_ref().map(SimulatedStore::files), [before, vec![]]);
    }
}

/// As with an overlay, whose writes stay on the host.
#[test]
fn a_save_is_refused_if_a_rank_sees_the_folder_but_writes_to_a_copy() {
    let first = SimulatedStore::default();
    let error = shared_error(2, |comm| {
        let (shared, copy) = (first.clone(), SimulatedStore::default());
        copy.make_folder("/a".as_ref()).unwrap();
        let own = copy.clone();
        let overlay = copy.with_hook(move |operation, path| {
            if operation == Operation::Open && shared.files().iter().any(|it| it == path) {
                own.put(path, &[]).ok();
            }
            Fate::Fine
        });
        on_store(if comm.rank() == 0 { &first } else { &overlay }).save(
            comm,
            &Trainee::small(comm).at(1),
            "/a",
        )
    });
    assert_says(error, &["do not share the folder", "rank 0 cannot see rank-00001"]);
    assert!(first.files().is_empty());
}

#[test]
fn a_resume_says_so_and_marks_nothing_as_damaged() {
    let hosts = [(); 2].map(|()| SimulatedStore::default());
    on_ranks(2, |comm| on_store(&hosts[0]).save(comm, &Trainee::small(comm).at(1), "/run/step-1"));
    let error = shared_error(2, |comm| {
        resumed(&on_store(&hosts[comm.rank()]), comm, "/run".as_ref(), &Retention::new()).map(drop)
    });
    assert_says(&error, &["do not share the folder /run/step-1: rank 1 cannot see"]);
    assert_eq!((error.kind(), hosts[0].files().len()), (ErrorKind::Storage, 3));
}

#[test]
fn through_rank_0_the_checkpoint_is_an_ordinary_one() {
    let (store, path) = (SimulatedStore::default(), Path::new("/a"));
    for (version, (size, len, compression)) in (1..).zip([
        (3, 5 << 20, Compression::Zstd),
        (40, 1 << 20, Compression::None),
        (3, 2, Compression::Auto),
    ]) {
        on_ranks(size, |comm| {
            let options =
                through_first(&store, comm).compression(compression).memory(32 << 20).verify(true);
            options.save(comm, &Trainee::new(comm, len).at(version), path)
        });
        assert_eq!(store.files().len(), 1 + size.min(len));
        assert_eq!(on_ranks(2, |comm| loaded(&on_store(&store), comm, len, path)), [version; 2]);
        let found =
            on_ranks(size + 1, |comm| loaded(&through_first(&store, comm), comm, len, path));
        assert_eq!(found, vec![version; size + 1]);
    }
}

#[test]
fn through_rank_0_a_run_saves_in_the_background_prunes_and_falls_back() {
    let (store, run, retention) =
        (SimulatedStore::default(), Path::new("/run"), Retention::new().keep_last(2));
    on_ranks(3, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&through_first(&store, comm), comm, run, &retention)?;
        [1, 2, 3, 3]
            .into_iter()
            .try_for_each(|step| checkpointer.save(step, &trainee.at(step)).map(drop))?;
        checkpointer.finish()
    });
    assert_eq!(store.files().len(), 9);
    store.remove(store.files().last().unwrap()).unwrap();
    let found = on_ranks(4, |comm| {
        Ok(resumed(&through_first(&store, comm), comm, run, &retention)?.1.whole())
    });
    assert_eq!(found, [2; 4]);
}

#[test]
fn through_rank_0_a_full_disk_fails_every_rank_and_costs_nothing() {
    let store = SimulatedStore::default();
    on_ranks(2, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/a"));
    for failing in [Operation::Create, Operation::Write, Operation::Finish] {
        let full = store.with_hook(move |operation, path| {
            let fails = operation == failing && path.to_string_lossy().contains("rank-0001");
            if fails { Fate::Fail(StorageFull) } else { Fate::Fine }
        });
        let error = shared_error(24, |comm| {
            through_first(&full, comm).save(comm, &Trainee::small(comm).at(2), "/a")
        });
        assert_eq!((error.io_kind(), store.files().len()), (Some(StorageFull), 3), "{error}");
    }
}

#[test]
fn through_rank_0_a_store_that_hangs_holds_nobody() {
    let store = SimulatedStore::default();
    let hanging = store.with_hook(|operation, path| {
        let hangs = operation == Operation::Write && path.to_string_lossy().contains("rank-00002");
        std::thread::sleep(Duration::from_secs(if hangs { 3 } else { 0 }));
        Fate::Fine
    });
    let error = shared_error(3, |comm| {
        through_first(&hanging, comm).timeout(Duration::from_secs(2)).save(
            comm,
            &Trainee::small(comm).at(1),
            "/a",
        )
    });
    assert_says(error, &["rank 0's store did not answer"]);
    // Only the marker stays, which would explain a file that came late.
    assert!(matches!(&store.files()[..], [marker] if format!("{marker:?}").contains(".dropped")));
    assert_eq!(on_store(&store).read("/a").unwrap_err().kind(), shardkeep::ErrorKind::NotFound);
}

#[test]
fn through_rank_0_only_it_needs_keys_to_a_bucket() {
    let (server, len, path) = (Server::start(), 9 << 20, &in_bucket("a"));
    let options = |comm: &Communicator| match comm.rank() {
        0 => server.access().options().shared_folder(false),
        _ => through_first(&SimulatedStore::default(), comm),
    };
    on_ranks(3, |comm| options(comm).save(comm, &Trainee::new(comm, len).at(1), path));
    assert_eq!(on_ranks(2, |comm| loaded(&options(comm), comm, len, path)), [1; 2]);
}
