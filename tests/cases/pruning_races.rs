//! What happens beside a pruner: saves of the same step, jobs that it replaced, and readers.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use shardkeep::{ErrorKind, Options, Result, Retention};
use shardkeep_store::Store;
use shardkeep_tests::below::prune;
use shardkeep_tests::process::finish;
use shardkeep_tests::simulated::{Disk, Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{each, job_alone, on_store};
use shardkeep_tests::{assert_says, scratch};

use crate::{CLI, JOB, shardkeep};

const RUN: &str = "/run";

/// Returns the step and the version that it resumed from.
fn job(store: &SimulatedStore, saves: &[(u64, u64)]) -> Result<(u64, u64)> {
    job_alone(&on_store(store), RUN.as_ref(), &Retention::new(), saves.iter().copied())
}

fn prune_to_one(store: &SimulatedStore) {
    prune(&on_store(store), RUN, &Retention::new().keep_last(1))
        .unwrap_or_else(|error| panic!("{error}\n{store:#?}"));
}

/// The store, on which `event` happens just before the call of number `moment` among those that
/// `count`. The function tells whether it has.
fn interrupted(
    store: &SimulatedStore,
    moment: usize,
    counts: fn(Operation) -> bool,
    event: impl Fn(&SimulatedStore) + Send + Sync + 'static,
) -> (SimulatedStore, Box<dyn Fn() -> bool>) {
    let (calls, plain) = (Arc::new(Mutex::new(0)), store.clone());
    let counter = calls.clone();
    let hooked = store.with_hook(move |operation, _| {
        let mut calls = counter.lock().unwrap();
        if counts(operation) {
            (*calls == moment).then(|| event(&plain));
            *calls += 1;
        }
        Fate::Fine
    });
    (hooked, Box::new(move || *calls.lock().unwrap() > moment))
}

/// Steps 10 and 20, of which a prune removes the first.
fn two_steps() -> SimulatedStore {
    let store = SimulatedStore::default();
    job(&store, &[(10, 10), (20, 20)]).unwrap();
    store
}

#[test]
fn a_pruner_that_dies_at_any_moment_loses_no_step_that_was_committed_beside_it() {
    let (rng, mut cases) = (&mut Rng::with_seed(0), 0);
    for moment in 0.. {
        let store = two_steps();
        let (pruner, has_happened) =
            interrupted(&store, moment, |_| true, |it| _ = job(it, &[(10, 777)]).unwrap());
        let history = store.record(|| prune_to_one(&pruner));
        if !has_happened() {
            return println!("{moment} moments, {cases} kills and power cuts");
        }
        // From the moment at which the successor's commit is durable.
        let is_before = |disk: &&Disk| job(&disk.after_power_cut(|| false), &[]) != Ok((10, 777));
        assert_eq!(job(&store, &[]), Ok((10, 777)), "moment {moment}");
        for disk in history.iter().skip_while(is_before) {
            for store in [disk.after_kill(), disk.after_power_cut(|| rng.bool())] {
                assert_eq!(job(&store, &[]), Ok((10, 777)), "moment {moment}: {store:#?}");
                prune_to_one(&store);
                assert_eq!(job(&store, &[(30, 30)]), Ok((10, 777)), "moment {moment}: {store:#?}");
                on_store(&store).read("/run/step-00000010").unwrap();
                prune_to_one(&store);
                assert_eq!(store.files().len(), 3, "moment {moment}: {store:#?}");
                cases += 1;
            }
        }
    }
}

/// As a pruner of the first release left it, when it was killed before it undid its rename.
fn displaced() -> SimulatedStore {
    let (store, step) = (two_steps(), Path::new("/run/step-00000010"));
    let data = store.list(step).unwrap().pop().unwrap();
    let marker = format!("manifest.{}.dropped", data.split('.').nth(1).unwrap());
    job(&store, &[(10, 777)]).unwrap();
    store.rename(&step.join("manifest.pb"), &step.join(marker)).unwrap();
    store
}

#[test]
fn putting_a_manifest_back_never_replaces_a_newer_one() {
    let store = displaced();
    assert_eq!(job(&store, &[]), Ok((10, 777)));
    prune_to_one(&store);
    assert_eq!(store.list("/run/step-00000010".as_ref()).unwrap()[0], "manifest.pb");
    for moment in 0.. {
        let store = displaced();
        let (pruner, has_happened) =
            interrupted(&store, moment, |_| true, |it| _ = job(it, &[(10, 888)]).unwrap());
        prune_to_one(&pruner);
        if !has_happened() {
            break;
        }
        assert_eq!(job(&store, &[]), Ok((10, 888)), "moment {moment}: {store:#?}");
    }
}

#[test]
fn two_pruners_and_a_save_of_their_step_lose_nothing() {
    for first in 0.. {
        // The second pruner stalls just before its rename, for as long as the first one runs.
        let store = two_steps();
        let outcome = Arc::new(Mutex::new(false));
        let happened = outcome.clone();
        let (second, _) = interrupted(
            &store,
            0,
            |it| it == Operation::Rename,
            move |store| {
                let (pruner, has_happened) =
                    interrupted(store, first, |_| true, |it| _ = job(it, &[(10, 777)]).unwrap());
                prune_to_one(&pruner);
                *happened.lock().unwrap() = has_happened();
            },
        );
        prune_to_one(&second);
        if !*outcome.lock().unwrap() {
            break;
        }
        assert_eq!(job(&store, &[]), Ok((10, 777)), "moment {first}: {store:#?}");
    }
}

/// The successor drops the old job's claim, and prunes the folder that it lay in.
#[test]
fn a_job_whose_files_a_successor_has_pruned_is_superseded() {
    let keep = Retention::new().keep_last(1);
    for moment in 0.. {
        let (store, rules) = (two_steps(), keep.clone());
        let (old, has_happened) = interrupted(
            &store,
            moment,
            |_| true,
            move |it| {
                job_alone(&on_store(it), RUN.as_ref(), &rules, each([50, 60])).unwrap();
            },
        );
        let outcome = job_alone(&on_store(&old), RUN.as_ref(), &keep, each([30, 40]));
        if !has_happened() {
            return println!("{moment} moments");
        }
        // A job that has not resumed yet is the later one, and may go back.
        if outcome != Ok((60, 60)) {
            let kind = outcome.as_ref().err().map(shardkeep::Error::kind);
            assert!(kind.is_none_or(|it| it == ErrorKind::Superseded), "{moment}: {outcome:?}");
            assert_eq!(job(&store, &[]), Ok((60, 60)), "moment {moment}: {store:#?}");
        }
    }
}

#[test]
fn a_reader_beside_a_job_that_prunes_never_finds_the_run_empty() {
    let keep = Retention::new().keep_last(1);
    for moment in 0.. {
        let (store, rules) = (two_steps(), keep.clone());
        let (reader, has_happened) = interrupted(
            &store,
            moment,
            |_| true,
            move |it| {
                job_alone(&on_store(it), RUN.as_ref(), &rules, each([30])).unwrap();
            },
        );
        match on_store(&reader).read(RUN) {
            Ok(tree) => assert!(tree.step() >= Some(20), "moment {moment}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Superseded, "{moment}: {error}"),
        }
        if !has_happened() {
            break;
        }
    }
}

#[test]
fn verify_skips_a_step_that_is_pruned_while_it_runs() {
    let folder = scratch();
    let (run, library) = (folder.path().join("run"), folder.path().join("meddler.so"));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/meddler.c");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl");
    finish(&mut compile).expect(0);
    job_alone(&Options::new(), &run, &Retention::new(), each(1..=3)).unwrap();
    // When it opens the first data file, that step and the next are pruned.
    let mut verify = Command::new(CLI);
    verify.current_dir(&run).args(["verify", ".", "--json"]).env("LD_PRELOAD", &library);
    verify.env("AT_FILE", ".data").env("RUN_FIRST", format!("'{CLI}' prune . --keep-last 1 >&2"));
    let verified = finish(&mut verify).expect(0);
    assert_says(&verified.stderr, &["skipped ./step-00000001", "skipped ./step-00000002"]);
    assert_eq!(verified.json()["checkpoints"].as_array().unwrap().len(), 1);
}

#[test]
fn verify_ls_and_prune_work_beside_a_real_job() {
    let folder = scratch();
    job_alone(&Options::new(), folder.path(), &Retention::new(), each([1])).unwrap();
    let mut job = Command::new(JOB);
    let mut job =
        job.arg("endless-alone").arg(folder.path()).stdout(Stdio::null()).spawn().unwrap();
    let lines = ["verify .", "verify .", "ls .", "prune . --keep-last 1"];
    let all = Vec::from_iter(lines.repeat(15).iter().map(|line| shardkeep(folder.path(), line)));
    job.kill().unwrap();
    assert_eq!(job.wait().unwrap().code(), None, "the job failed by itself");
    for finished in all {
        finished.expect(0);
    }
}
