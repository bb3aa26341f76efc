//! Runs that have committed and lost their steps, and runs that only look so.

use std::path::Path;
use std::process::Command;

use shardkeep::{Communicator, ErrorKind, Options, Result, Retention};
use shardkeep_store::Store;
use shardkeep_tests::bucket::{Server, in_bucket};
use shardkeep_tests::process::finish;
use shardkeep_tests::trainee::{
    Trainee, each, job_alone, on_demand, resumed, save_steps, steps_in,
};
use shardkeep_tests::{assert_says, scratch};

use crate::shardkeep;

const ADVICE: &str =
    "to start over, use another folder, or remove step-* and shardkeep-generation-*";

fn shell(run: &Path, line: &str) {
    finish(Command::new("sh").current_dir(run).args(["-ec", line])).expect(0);
}

fn train(run: &Path, steps: &[u64]) -> Result<u64> {
    let found = job_alone(&Options::new(), run, &Retention::new(), each(steps.iter().copied()));
    found.map(|it| it.0)
}

#[track_caller]
fn assert_refused_until_started_over(run: &Path) {
    let error = train(run, &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
    assert_says(error, &[ADVICE]);
    assert_eq!(shardkeep::read(run).unwrap_err().kind(), ErrorKind::Corrupt);
    assert!(!shardkeep::ls(run).is_ok_and(|all| all.is_empty()));
    let comm = Communicator::solo();
    let mut unresumed =
        Options::new().checkpointer(&comm, run, on_demand(), Retention::new()).unwrap();
    unresumed.save(1, &Trainee::small(&comm).at(1)).unwrap_err();

    shell(run, "rm -rf step-* shardkeep-generation-*");
    assert_eq!([train(run, &[1]), train(run, &[])], [Ok(0), Ok(1)]);
}

#[test]
fn a_run_that_has_committed_and_has_nothing_left_says_how_to_start_over() {
    let losses = [
        "rm -r step-*",
        "rm step-*/*",
        "truncate -s 0 step-*/manifest.pb",
        "truncate -s 0 step-*/* shardkeep-*",
        "rm step-*/*.data; truncate -s 0 step-*/manifest.pb",
        "rm step-*/*.data; for it in step-*; do echo junk >$it/manifest.pb; done",
        "rm step-*/*; for it in step-*; do ln -s gone $it/manifest.pb; done",
        "rm step-*/*; for it in step-*; do touch $it/eval.json; done",
    ];
    for (loss, steps) in losses.iter().flat_map(|it| [(it, &[0][..]), (it, &[10, 20])]) {
        println!("{loss}, after steps {steps:?}");
        let folder = scratch();
        train(folder.path(), steps).unwrap();
        shell(folder.path(), loss);
        assert_refused_until_started_over(folder.path());
    }
}

#[test]
fn runs_of_the_first_release_are_protected_as_far_as_their_files_tell() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/version-1-more/run");
    let copy = |change: &str| {
        let folder = scratch();
        shell(folder.path(), &format!("cp -R '{}'/. .; {change}", stored.display()));
        folder
    };
    for loss in [
        "rm step-*/*.data; truncate -s 0 step-*/manifest.pb",
        "rm step-*/*; mkdir step-00000014",
        "rm -r step-* shardkeep-*; echo 7 >shardkeep-generation-2",
    ] {
        assert_refused_until_started_over(copy(loss).path());
    }
    // A job that was killed in its first save leaves the same.
    for loss in ["rm -r step-*", "rm step-*/*"] {
        assert_eq!(train(copy(loss).path(), &[1]), Ok(0));
    }
}

#[test]
fn jobs_that_died_in_their_first_saves_leave_a_new_run() {
    let (folder, comm) = (scratch(), Communicator::solo());
    for step in 1..=3 {
        let (mut checkpointer, ..) =
            resumed(&Options::new(), &comm, folder.path(), &Retention::new()).unwrap();
        let failed = unsavable();
        checkpointer.save(step, &failed).unwrap().wait().unwrap_err();
        shell(folder.path(), &format!("mkdir step-{step} step-1{step}"));
    }
    assert_eq!([train(folder.path(), &[5]), train(folder.path(), &[])], [Ok(0), Ok(5)]);
}

#[test]
fn a_job_that_dies_in_its_first_save_passes_on_that_the_run_has_committed() {
    let (folder, comm) = (scratch(), Communicator::solo());
    train(folder.path(), &[0]).unwrap();
    let (mut checkpointer, ..) =
        resumed(&Options::new(), &comm, folder.path(), &Retention::new()).unwrap();
    let failed = unsavable();
    checkpointer.save(1, &failed).unwrap().wait().unwrap_err();
    shell(folder.path(), "rm -r step-*; test ! -e shardkeep-generation-1");
    assert_refused_until_started_over(folder.path());
}

#[test]
fn removing_the_newest_step_goes_back_one_with_a_warning() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let run = folder.path();
    let notes = || {
        let resumed = resumed(&Options::new(), &comm, run, &Retention::new()).unwrap().2;
        (resumed.step, resumed.report.unwrap().notes.join("\n"))
    };
    save_steps(run, &Retention::new(), &[10, 20]);
    shell(run, "rm -r step-00000020");
    assert_says(notes().1, &["fell back to step 10", "step-00000020 was committed last"]);
    assert_says(&shardkeep::read(run).unwrap().notes()[0], &["step-00000020 was committed last"]);
    // A later commit ends the warning, and pruning what the generation file names starts none.
    for job in [true, false] {
        match job {
            true => save_steps(run, &Retention::new(), &[15]),
            false => {
                drop(shardkeep::save(&comm, &Trainee::small(&comm).at(16), run.join("step-16")))
            }
        }
        shardkeep(run, "prune . --keep-last 1").expect(0);
        assert_eq!(notes(), (if job { 15 } else { 16 }, String::new()));
    }
}

#[test]
fn a_job_goes_on_in_a_run_that_was_emptied_unless_another_has_started_it_over() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let run = folder.path();
    train(run, &[1]).unwrap();
    let (mut checkpointer, mut trainee, _) =
        resumed(&Options::new(), &comm, run, &Retention::new()).unwrap();
    for step in [2, 3] {
        let report = checkpointer.save(step, &trainee.at(step)).unwrap().wait().unwrap();
        assert!(report.notes.is_empty(), "{report:?}");
        shell(run, "rm -r step-* shardkeep-generation-2");
    }
    train(run, &[1]).unwrap();
    let error = checkpointer.save(4, &trainee.at(4)).unwrap().wait().unwrap_err();
    assert_eq!((error.kind(), steps_in(run)), (ErrorKind::Superseded, vec![1]));
}

#[test]
fn a_run_in_a_bucket_whose_steps_have_expired_is_not_new() {
    let (server, run) = (Server::start(), &in_bucket("run"));
    let (options, store) = (server.access().options(), server.access().store());
    let train = |steps: &[u64]| job_alone(&options, run, &Retention::new(), each(steps.to_vec()));
    let remove = |start: &str| {
        for key in server.keys(run).iter().filter(|key| key.starts_with(start)) {
            store.remove(&run.join(key)).unwrap();
        }
    };
    train(&[1, 2]).unwrap();
    remove("step-");
    assert_says(train(&[]).unwrap_err(), &["has committed step 2", ADVICE]);
    remove("shardkeep-generation-");
    assert_eq!([train(&[1]), train(&[])], [Ok((0, 0)), Ok((1, 1))]);
}

/// A state whose buffer is too short for its shape.
fn unsavable() -> shardkeep::State<'static> {
    let mut state = shardkeep::State::new();
    state.tensor("weight", &[0f32], [2], shardkeep::Layout::whole());
    state
}
