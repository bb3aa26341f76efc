//! Runs that keep many steps: what a save reads of them, and scans that take long.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use shardkeep::{Communicator, Options, Retention, Step};
use shardkeep_tests::simulated::{Fate, SimulatedStore};
use shardkeep_tests::trainee::{each, job_alone, on_store, resumed, steps_in};
use shardkeep_tests::{assert_says, edit, on_ranks, scratch};

const RUN: &str = "/run";

#[test]
fn the_requests_of_a_save_do_not_grow_with_the_kept_steps() {
    let requests = |kept: u64, rule: fn(u64) -> Retention| {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        let store = SimulatedStore::default().with_hook(move |_, _| {
            counter.fetch_add(1, SeqCst);
            Fate::Fine
        });
        let (options, comm) = (on_store(&store), Communicator::solo());
        let (mut checkpointer, mut trainee, _) =
            resumed(&options, &comm, RUN.as_ref(), &rule(kept)).unwrap();
        let save = |step| {
            count.store(0, SeqCst);
            checkpointer
                .save(Step::new(step).metric(-(step as f64)), &trainee.at(step))
                .unwrap()
                .wait()
                .unwrap();
            count.load(SeqCst)
        };
        let counts = Vec::from_iter((1..kept + 20).map(save));
        assert!(options.ls(RUN).unwrap().len() >= kept as usize);
        *counts[kept as usize..].iter().max().unwrap()
    };
    let rules: [fn(u64) -> Retention; 3] = [
        |kept| Retention::new().keep_last(kept as usize),
        |kept| Retention::new().keep_best(kept as usize),
        |_| Retention::new().keep_every(1),
    ];
    for rule in rules {
        let (few, many) = (requests(30, rule), requests(150, rule));
        assert!(many <= few + 12 && many < 150, "{few} with 30 steps, and {many} with 150");
    }
}

#[test]
fn a_step_that_was_damaged_since_it_was_last_read_does_not_count_as_kept() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let (run, retention) =
        (folder.path(), Retention::new().keep_last(2).keep_best(1).keep_every(10));
    let (mut checkpointer, mut trainee, _) =
        resumed(&Options::new(), &comm, run, &retention).unwrap();
    let mut save = |step| {
        checkpointer
            .save(Step::new(step).metric(step as f64), &trainee.at(step))
            .unwrap()
            .wait()
            .unwrap()
    };
    let damage =
        |step: u64| edit(&run.join(format!("step-{step:08}/manifest.pb")), |it| it[30] ^= 1);
    (1..=30).map(|it| it * 10).chain([301, 302]).for_each(|step| drop(save(step)));
    damage(302);
    damage(100);
    save(303);
    assert!(steps_in(run).ends_with(&[300, 301, 303]), "{:?}", steps_in(run));
    // The older ones are read in turns.
    (304..320).for_each(|step| drop(save(step)));
    let kept = (1..=31).map(|it| it * 10).filter(|&it| it != 100).chain([318, 319]);
    assert_eq!(steps_in(run), Vec::from_iter(kept));
}

#[test]
fn the_next_best_stays_when_a_best_from_before_a_rollback_has_been_lost() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let (run, retention) = (folder.path(), Retention::new().keep_best(1).keep_every(10));
    let (mut checkpointer, mut trainee, _) =
        resumed(&Options::new(), &comm, run, &retention).unwrap();
    let steps =
        (1..=30).map(|it| (it * 10, 9.0)).chain([(305, 1.0), (310, 9.0), (311, 2.0), (312, 9.0)]);
    for (step, metric) in steps {
        match step {
            310 => drop(checkpointer.resume_at(300, &mut trainee.state()).unwrap()),
            312 => edit(&run.join("step-00000305/manifest.pb"), |it| it[30] ^= 1),
            _ => {}
        }
        checkpointer
            .save(Step::new(step).metric(metric), &trainee.at(step))
            .unwrap()
            .wait()
            .unwrap();
    }
    assert!(steps_in(run).ends_with(&[300, 310, 311, 312]), "{:?}", steps_in(run));
}

#[test]
fn a_save_comes_after_plain_saves_and_copies_into_a_long_run() {
    let (folder, comm, keep_all) = (scratch(), Communicator::solo(), Retention::new());
    let (run, other) = (&folder.path().join("run"), &folder.path().join("other"));
    job_alone(&Options::new(), other, &keep_all, each(1..=40)).unwrap();
    let (mut checkpointer, mut trainee, _) =
        resumed(&Options::new(), &comm, run, &keep_all).unwrap();
    for step in 101..=125 {
        match step {
            120 => (0..3).for_each(|_| {
                shardkeep::save(&comm, &trainee.at(103), run.join("step-00000103")).unwrap();
            }),
            122 => std::fs::rename(other.join("step-00000040"), run.join("step-00000040")).unwrap(),
            _ => {}
        }
        checkpointer.save(step, &trainee.at(step)).unwrap().wait().unwrap();
        assert_eq!(shardkeep::read(run).unwrap().value("version"), Ok(step));
    }
    // The loss of the last step is still noticed.
    std::fs::remove_dir_all(run.join("step-00000125")).unwrap();
    let report = resumed(&Options::new(), &comm, run, &keep_all).unwrap().2.report.unwrap();
    assert_says(report.notes.concat(), &["fell back to step 124"]);
}

#[test]
fn a_scan_may_take_longer_than_the_timeout() {
    let (store, run) = (SimulatedStore::default(), Path::new(RUN));
    job_alone(&on_store(&store), run, &Retention::new(), each(1..=160)).unwrap();
    // Sixteen threads make three requests for each step, so a scan takes three seconds.
    let slow = store.with_hook(|_, _| {
        std::thread::sleep(Duration::from_millis(100));
        Fate::Fine
    });
    let options = on_store(&slow).timeout(Duration::from_millis(1500));
    on_ranks(2, |comm| {
        let (mut checkpointer, mut trainee, resumed) =
            resumed(&options, comm, run, &Retention::new().keep_last(160))?;
        assert_eq!(resumed.step, 160);
        checkpointer.save(161, &trainee.at(161))?.wait()
    });
    assert_eq!(on_store(&store).ls(run).unwrap()[0].step, 2);
}
