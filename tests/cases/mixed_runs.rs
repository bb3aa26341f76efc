//! Runs that hold steps of another run, or of a history that they abandoned.

use std::path::Path;
use std::process::Command;

use shardkeep::{Communicator, Options, Result, Retention};
use shardkeep_tests::process::finish;
use shardkeep_tests::trainee::{Trainee, each, job_alone, resumed, save_steps, steps_in};
use shardkeep_tests::{assert_says, scratch};

use crate::shardkeep;

fn shell(folder: &Path, line: &str) {
    finish(Command::new("sh").current_dir(folder).args(["-ec", line])).expect(0);
}

/// The step that a resume takes, which `read` and `ls` must agree with.
fn newest(run: &Path) -> Result<u64> {
    let (step, _) = job_alone(&Options::new(), run, &Retention::new(), each([]))?;
    assert_eq!(shardkeep::read(run)?.step(), Some(step));
    let listed = shardkeep::ls(run)?.into_iter().filter(|it| it.is_newest);
    assert_eq!(Vec::from_iter(listed.map(|it| it.step)), [step]);
    Ok(step)
}

fn go_back(run: &Path, to: u64, then_save: u64, retention: &Retention) {
    let comm = Communicator::solo();
    let (mut checkpointer, mut trainee, _) =
        resumed(&Options::new(), &comm, run, retention).unwrap();
    checkpointer.resume_at(to, &mut trainee.state()).unwrap();
    checkpointer.save(then_save, &trainee.at(then_save)).unwrap().wait().unwrap();
}

/// A job that takes the run over, and whose first save fails.
fn fail_a_save(run: &Path) {
    let comm = Communicator::solo();
    let (mut checkpointer, ..) = resumed(&Options::new(), &comm, run, &Retention::new()).unwrap();
    let mut twice = shardkeep::State::new();
    twice.value("x", &1).value("x", &2);
    checkpointer.save(99, &twice).unwrap().wait().unwrap_err();
}

#[test]
fn a_lower_step_from_a_run_with_more_jobs_is_not_the_newest() {
    for bring in ["ln -s ../old/step-00000006 new/", "cp -r old/step-00000006 new/"] {
        let folder = scratch();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
        (4..=6).for_each(|step| save_steps(&old, &Retention::new(), &[step]));
        save_steps(&new, &Retention::new(), &[10, 20]);
        shell(folder.path(), bring);
        assert_eq!(newest(&new), Ok(20), "{bring}");
        fail_a_save(&new);
        assert_eq!(newest(&new), Ok(20), "{bring}");
        shardkeep(&new, "prune . --keep-last 1").expect(0);
        assert_eq!(newest(&new), Ok(20), "{bring}");
    }
}

#[test]
fn later_steps_that_are_copied_back_from_a_copy_of_the_run_count() {
    let folder = scratch();
    save_steps(&folder.path().join("here"), &Retention::new(), &[10]);
    shell(folder.path(), "cp -r here there");
    save_steps(&folder.path().join("there"), &Retention::new(), &[20]);
    shell(folder.path(), "cp -r there/step-00000020 here/");
    assert_eq!(newest(&folder.path().join("here")), Ok(20));
}

#[test]
fn a_run_of_links_resumes_after_its_parent_has_restarted() {
    let folder = scratch();
    save_steps(&folder.path().join("parent"), &Retention::new(), &[10]);
    shell(folder.path(), "mkdir fork; ln -s $PWD/parent/* fork/");
    save_steps(&folder.path().join("parent"), &Retention::new(), &[20]);
    save_steps(&folder.path().join("fork"), &Retention::new(), &[15]);
    assert_eq!(newest(&folder.path().join("fork")), Ok(15));
}

#[test]
fn abandoned_steps_do_not_return_when_the_last_commit_is_removed() {
    for has_later_job in [false, true] {
        let folder = scratch();
        let run = folder.path();
        save_steps(run, &Retention::new(), &[2, 4, 8, 10]);
        go_back(run, 4, 5, &Retention::new());
        has_later_job.then(|| fail_a_save(run));
        shell(run, "rm -r step-00000005");
        assert_eq!(newest(run), Ok(4));
        assert_says(shardkeep(run, "verify .").expect(0).stderr, &["was committed last"]);
        shardkeep(run, "prune . --keep-last 1").expect(0);
        assert_eq!((newest(run), steps_in(run)), (Ok(4), vec![4, 8, 10]));

        shell(run, "rm -r step-00000004");
        for error in [newest(run).unwrap_err(), shardkeep::read(run).unwrap_err()] {
            assert_says(error, &["steps 8, 10 are left", "name its step"]);
        }
        let comm = Communicator::solo();
        let (schedule, retention) = Default::default();
        let mut job = shardkeep::Checkpointer::new(&comm, run, schedule, retention).unwrap();
        assert_eq!(job.resume_at(8, &mut Trainee::small(&comm).state()).unwrap().step, 8);
    }
}

#[test]
fn a_newest_step_that_is_half_copied_prunes_nothing() {
    for loss in ["rm step-00000003/*.data", "truncate -s 9 step-00000003/*.data"] {
        let folder = scratch();
        save_steps(folder.path(), &Retention::new(), &[1, 2, 3]);
        shell(folder.path(), loss);
        let refused = shardkeep(folder.path(), "prune . --keep-last 1").expect(2);
        assert_says(refused.stderr, &["missing or cut short", "nothing was removed"]);
        assert_eq!(steps_in(folder.path()), [1, 2, 3]);
    }
}
