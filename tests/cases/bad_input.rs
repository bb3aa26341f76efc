//! Mistakes in a call: the same clear error on every rank, and the earlier checkpoint untouched.

use std::path::Path;
use std::time::Duration;

use shardkeep::{
    Buffer, Communicator, ErrorKind, Layout, Mesh, Options, Region, Report, Result, State,
};
use shardkeep_tests::{assert_says, contents, everywhere, on_ranks, rows, scratch, shared_error};

use crate::{load_numbered, save_numbered};

/// Runs a wrong call on three ranks, over an existing checkpoint.
#[track_caller]
fn assert_refused(words: &[&str], call: impl Fn(&Communicator, &Path) -> Result<Report> + Sync) {
    let folder = scratch();
    save_numbered(&Options::new(), 2, &[6], folder.path());
    let before = contents(folder.path());
    let error = shared_error(3, |comm| {
        let outcome = call(comm, folder.path());
        load_numbered(&Options::new(), comm, &[6], folder.path())
            .expect("the communicator still works");
        outcome
    });
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert_says(error, words);
    assert_eq!(contents(folder.path()), before);
}

#[track_caller]
fn assert_layout_refused(words: &[&str], layout: impl Fn(&Communicator) -> Layout + Sync) {
    assert_refused(words, |comm, path| {
        let len = layout(comm).shard([6, 2], comm.rank()).map_or(0, |shard| shard.len());
        shardkeep::save(
            comm,
            State::new().tensor("weight", &vec![0f32; len], [6, 2], layout(comm)),
            path,
        )
    });
}

fn row_ranges(ranges: [(usize, usize); 3]) -> impl Fn(&Communicator) -> Layout + Sync {
    move |comm| Layout::boxes([Region::new([ranges[comm.rank()].0, 0], [ranges[comm.rank()].1, 2])])
}

#[test]
fn gaps_and_overlaps_name_the_tensor_the_region_and_the_ranks() {
    assert_layout_refused(
        &["weight", "gap", "[3..4, 0..2]", "rank 1", "rank 2"],
        row_ranges([(0, 2), (2, 1), (4, 2)]),
    );
    assert_layout_refused(
        &["weight", "overlap", "[2..5, 0..2] on rank 1", "[4..6, 0..2] on rank 2"],
        row_ranges([(0, 2), (2, 3), (4, 2)]),
    );
    assert_layout_refused(
        &["rank 2: weight", "does not lie inside"],
        row_ranges([(0, 2), (2, 2), (4, 3)]),
    );
    assert_layout_refused(&["weight", "[0..6, 1..2] on rank 1"], |comm| {
        everywhere(comm).split("dp", comm.rank() % 2)
    });
}

#[test]
fn a_layout_that_does_not_fit_is_explained() {
    assert_layout_refused(&["weight", "no axis \"tp\""], |comm| everywhere(comm).split("tp", 0));
    assert_layout_refused(&["no dimension 2"], |comm| everywhere(comm).split("dp", 2));
    assert_layout_refused(&["used twice"], |comm| rows(comm).split("dp", 1));
    assert_layout_refused(&["add up to 5"], |comm| {
        everywhere(comm).split_sections("dp", 0, [2, 3])
    });
    assert_layout_refused(&["cannot be padded to 5"], |comm| rows(comm).pad(0, 5));
    assert_layout_refused(&["2^56"], |comm| rows(comm).pad(0, usize::MAX));
    assert_layout_refused(&["has 4 ranks, but the job has 3"], |_| {
        Layout::on(&Mesh::new([("dp", 4)]))
    });
    assert_layout_refused(&["has no ranks"], |_| Layout::on(&Mesh::new([("dp", 0)])));
}

#[test]
fn ranks_that_disagree_are_named() {
    assert_refused(
        &["weight", "float32 [3] on ranks 0-1", "float32 [4] on rank 2"],
        |comm, path| {
            let len = 3 + comm.rank() / 2;
            shardkeep::save(
                comm,
                State::new().tensor("weight", &vec![0f32; len], [len], Layout::whole()),
                path,
            )
        },
    );
    assert_refused(&["weight", "rank 1, whose state lacks it"], |comm, path| {
        let mut state = State::new();
        if comm.rank() != 1 {
            state.tensor("weight", &[0u8], [3], rows(comm));
        }
        shardkeep::save(comm, &state, path)
    });
    assert_refused(&["different calls", "a save to", "a load of"], |comm, path| {
        match comm.rank() {
            2 => shardkeep::load(comm, &mut State::new(), path),
            _ => shardkeep::save(comm, &State::new(), path),
        }
    });
    assert_refused(&["different calls"], |comm, path| {
        shardkeep::save(comm, &State::new(), path.join(comm.rank().to_string()))
    });
    assert_refused(&["different options"], |comm, path| {
        Options::new().step(comm.rank() as u64).save(comm, &State::new(), path)
    });
}

#[test]
fn a_wrong_buffer_is_refused() {
    assert_refused(&["rank 1: weight", "has 3 elements", "has 2"], |comm, path| {
        shardkeep::save(
            comm,
            State::new().tensor("weight", &vec![0f32; 2 + comm.rank() % 2], [6], rows(comm)),
            path,
        )
    });
    assert_refused(&["weight", "needs 6 elements"], |comm, path| {
        shardkeep::save(
            comm,
            State::new().tensor(
                "weight",
                Buffer::from(&[0f32; 2]).with_strides([5]),
                [6],
                rows(comm),
            ),
            path,
        )
    });
    assert_refused(&["weight", "pass `&mut`"], |comm, path| {
        shardkeep::load(comm, State::new().tensor("weight", &[0f32; 2], [6], rows(comm)), path)
    });
    assert_refused(&["weight", "several elements one place"], |comm, path| {
        shardkeep::load(
            comm,
            State::new().tensor(
                "weight",
                Buffer::from(&mut [0f32]).with_strides([0]),
                [6],
                rows(comm),
            ),
            path,
        )
    });
}

#[test]
fn paths_must_form_a_tree() {
    assert_refused(&["a is in the state twice"], |comm, path| {
        shardkeep::save(comm, State::new().value("a", &1).value("a", &1), path)
    });
    assert_refused(&["a value on rank 0, but holds a.b on ranks 1-2"], |comm, path| {
        match comm.rank() {
            0 => shardkeep::save(comm, State::new().value("a", &1), path),
            _ => shardkeep::save(comm, State::new().value(["a", "b"], &1), path),
        }
    });
}

#[test]
fn bad_settings_on_one_rank_are_refused() {
    let settings = [
        (Options::new().memory(5), "32 MiB"),
        (Options::new().threads(0), "at least 1"),
        (Options::new().timeout(Duration::ZERO), "timeout"),
    ];
    for (options, words) in settings {
        let choose =
            |comm: &Communicator| if comm.rank() == 1 { options.clone() } else { Options::new() };
        assert_refused(&["rank 1", words], |comm, path| {
            choose(comm).save(comm, &State::new(), path)
        });
    }
}

#[test]
fn an_endless_timeout_and_budget_are_fine() {
    let (folder, options) =
        (scratch(), Options::new().timeout(Duration::MAX).memory(usize::MAX).threads(usize::MAX));
    save_numbered(&options, 2, &[6], folder.path());
    on_ranks(2, |comm| load_numbered(&options, comm, &[6], folder.path()));
}

#[test]
fn a_tree_refuses_paths_that_no_checkpoint_could_hold() {
    let mut tree = shardkeep::Tree::new();
    tree.insert_value(["a", "b"], &1).unwrap();
    tree.insert_value("z", &1).unwrap();
    assert_says(tree.insert_value("a", &1).unwrap_err(), &["a is a leaf, yet holds a.b"]);
    assert_says(tree.insert_value(["a", "b", "c"], &1).unwrap_err(), &["yet holds a.b.c"]);
    assert_says(tree.insert_value([""; 0], &1).unwrap_err(), &["empty path"]);
    assert_says(tree.insert_value("z", &1).unwrap_err(), &["already in the tree"]);
    assert_eq!(tree.paths().count(), 2);
}
