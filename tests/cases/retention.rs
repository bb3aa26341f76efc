//! Which checkpoints stay, in the library and with `ls` and `prune`.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use shardkeep::{BestMode, Options, Retention, Step};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{on_store, resumed, save_steps, steps_in};
use shardkeep_tests::{assert_says, contents, on_ranks, scratch};

use crate::shardkeep;

/// Saves steps 1 to 8 with metrics.
fn save_scored(run: &Path, retention: Retention) -> Vec<u64> {
    on_ranks(2, |comm| {
        let (mut checkpointer, mut trainee, _) = resumed(&Options::new(), comm, run, &retention)?;
        for (step, metric) in (1..).zip([
            Some(5.0),
            Some(1.0),
            Some(9.0),
            Some(f64::NAN),
            Some(1.0),
            Some(2.0),
            None,
            Some(6.0),
        ]) {
            checkpointer.save(Step::new(step).metric(metric), &trainee.at(step))?;
        }
        checkpointer.finish()
    });
    steps_in(run)
}

#[test]
fn the_rules_keep_their_union() {
    let kept = |retention| save_scored(scratch().path(), retention);
    let (new, all) = (Retention::new, Vec::from_iter(1..=8));
    assert_eq!(kept(new()), all);
    assert_eq!(kept(new().keep_last(1)), [8]);
    assert_eq!(kept(new().keep_best(1)), [2, 8]);
    assert_eq!(kept(new().keep_best(2).best_mode(BestMode::Max).keep_last(2)), [3, 7, 8]);
    assert_eq!(kept(new().keep_every(3).keep_last(1).keep_best(2)), [2, 3, 5, 6, 8]);
    assert_eq!(kept(new().keep_younger_than(Duration::from_secs(3600)).keep_last(1)), all);
    assert_eq!(kept(new().keep_younger_than(Duration::ZERO)), [8]);
}

#[test]
fn file_times_play_no_part() {
    let (folder, keep) = (scratch(), Retention::new().keep_last(2));
    save_steps(folder.path(), &keep, &[800, 900]);
    for (step, seconds) in [("step-00000800", 4_000_000_000), ("step-00000900", 1)] {
        for path in [folder.path().join(step), folder.path().join(step).join("manifest.pb")] {
            fs::File::open(path)
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_secs(seconds))
                .unwrap();
        }
    }
    save_steps(folder.path(), &keep, &[1000]);
    assert_eq!(steps_in(folder.path()), [900, 1000]);
}

#[test]
fn higher_steps_and_other_peoples_files_stay() {
    let (folder, keep) = (scratch(), Retention::new().keep_last(2));
    let at = |name: &str| folder.path().join(name);
    save_steps(folder.path(), &Retention::new(), &[10, 20, 90]);
    ["step-5", "logs"].iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    let foreign = [
        "step-00000010/eval.json",
        "step-5/manifest.pb",
        "logs/rank-00000.1-00000001.data",
        "step-7",
    ];
    foreign.iter().for_each(|name| fs::write(at(name), "theirs").unwrap());
    save_steps(folder.path(), &keep, &[30]);
    assert_eq!(steps_in(folder.path()), [20, 30, 90]);
    assert!(foreign.iter().all(|name| at(name).exists()));
    assert_eq!(contents(&at("step-00000010")).len(), 1);
    save_steps(folder.path(), &keep, &[100]);
    assert_eq!(steps_in(folder.path()), [30, 100]);
}

#[test]
fn one_rank_prunes_and_only_after_a_commit() {
    let (store, keep) = (SimulatedStore::default(), Retention::new().keep_last(1));
    let outcomes = on_ranks(2, |comm| {
        let removals = Arc::new(AtomicUsize::new(0));
        let counter = removals.clone();
        let own = store.with_hook(move |operation, path| {
            counter.fetch_add(
                usize::from(
                    operation == Operation::Remove && path.starts_with("/run/step-00000001"),
                ),
                SeqCst,
            );
            let fails = operation == Operation::Finish && path.starts_with("/run/step-00000003");
            if fails { Fate::Fail(std::io::ErrorKind::Other) } else { Fate::Fine }
        });
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(&own), comm, Path::new("/run"), &keep)?;
        let notes = [1, 2, 3].map(|step| {
            checkpointer
                .save(step, &trainee.at(step))
                .unwrap()
                .wait()
                .ok()
                .map(|report| report.notes.len())
        });
        Ok((notes, removals.load(SeqCst) > 0))
    });
    assert_eq!(outcomes, [([Some(0), Some(0), None], true), ([Some(0), Some(0), None], false)]);
    assert_eq!(
        Vec::from_iter(on_store(&store).ls("/run").unwrap().iter().map(|saved| saved.step)),
        [2]
    );
}

#[test]
fn the_best_is_listed_and_exported_by_name() {
    let folder = scratch();
    save_scored(&folder.path().join("run"), Retention::new().best_mode(BestMode::Max));
    let listed = shardkeep(folder.path(), "ls run --json").expect(0).json();
    let with = |key: &str| {
        Vec::from_iter(
            listed["checkpoints"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|it| it[key] == true)
                .map(|it| it["step"].clone()),
        )
    };
    assert_eq!([with("is_best"), with("is_newest")], [[3], [8]]);
    assert_says(
        shardkeep(folder.path(), "ls run").expect(0).stdout,
        &["STEP", "9.0", "best", "newest"],
    );
    shardkeep(folder.path(), "export run/best best.safetensors").expect(0);
    shardkeep(folder.path(), "diff best.safetensors run/step-00000003 --only weight").expect(0);
    // A later job that does not say which way is better keeps the run's way.
    save_scored(&folder.path().join("run"), Retention::new());
    assert_eq!(shardkeep::read(folder.path().join("run/best")).unwrap().step(), Some(3));

    save_steps(&folder.path().join("plain"), &Retention::new(), &[1]);
    assert_says(shardkeep(folder.path(), "inspect plain/best").expect(2).stderr, &["has a metric"]);
    assert_says(shardkeep(folder.path(), "ls gone").expect(2).stderr, &["does not exist"]);
}

#[test]
fn prune_spares_a_save_in_progress_and_a_dry_run_changes_nothing() {
    let folder = scratch();
    save_scored(folder.path(), Retention::new());
    for (step, marker) in [("step-9", "pending"), ("step-10", "dropped")] {
        fs::create_dir(folder.path().join(step)).unwrap();
        for name in [format!("manifest.1-00000001.{marker}"), "rank-00000.1-00000001.data".into()] {
            fs::write(folder.path().join(step).join(name), "").unwrap();
        }
    }
    let planned =
        shardkeep(folder.path(), "prune . --keep-last 2 --keep-best 1 --dry-run").expect(0).stdout;
    assert_says(
        &planned,
        &["would remove ./step-00000001", "would remove leftovers in ./step-10", "would keep 3"],
    );
    assert_eq!((steps_in(folder.path()).len(), folder.path().join("step-10").exists()), (8, true));
    let done = shardkeep(folder.path(), "prune . --keep-last 2 --keep-best 1").expect(0).stdout;
    assert_eq!(done, planned.replace("would remove", "removed").replace("would keep", "kept"));
    assert_eq!(steps_in(folder.path()), [2, 7, 8]);
    assert_eq!(
        (contents(&folder.path().join("step-9")).len(), folder.path().join("step-10").exists()),
        (2, false)
    );
    for line in [
        "prune .",
        "prune . --keep-last 0",
        "prune step-00000008 --keep-last 1",
        "prune gone --keep-last 1",
    ] {
        shardkeep(folder.path(), line).expect(2);
    }
}

#[test]
fn a_run_forked_by_a_link_leaves_its_base_alone() {
    let folder = scratch();
    let (base, fork) = (folder.path().join("base"), folder.path().join("fork"));
    save_steps(&base, &Retention::new(), &[20]);
    let before = contents(&base.join("step-00000020"));
    fs::create_dir(&fork).unwrap();
    std::os::unix::fs::symlink(base.join("step-00000020"), fork.join("step-00000020")).unwrap();
    save_steps(&fork, &Retention::new().keep_last(1), &[30, 40]);
    assert_eq!((steps_in(&fork), contents(&base.join("step-00000020"))), (vec![20, 40], before));
    assert_says(
        shardkeep(&fork, "prune . --keep-best 1").expect(2).stderr,
        &["no checkpoint has a metric"],
    );
}
