//! What a resume loads, and when it refuses.

use std::fs;
use std::io;
use std::path::Path;

use shardkeep::{ErrorKind, Options, Retention, State};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_demand, on_store, resumed, save_steps, steps_in};
use shardkeep_tests::{assert_says, contents, data_file, edit, on_ranks, scratch, shared_error};

/// Resumes on three ranks, which must agree. Returns the step and the notes.
fn resume(run: &Path, step: Option<u64>) -> shardkeep::Result<(u64, String)> {
    let outcomes = shardkeep::Communicator::threads(3, |comm| {
        let (mut checkpointer, mut trainee) = (
            Options::new().checkpointer(&comm, run, on_demand(), Retention::new())?,
            Trainee::small(&comm),
        );
        let resumed = match step {
            Some(step) => checkpointer.resume_at(step, &mut trainee.state())?,
            None => checkpointer.resume(&mut trainee.state())?,
        };
        assert_eq!(trainee.whole(), resumed.step);
        Ok((resumed.step, resumed.report.map(|report| report.notes.join("\n")).unwrap_or_default()))
    });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    outcomes[0].clone()
}

fn flip(run: &Path, step: u64) {
    edit(&data_file(&run.join(format!("step-{step:08}")), 1), |bytes| bytes[3] ^= 1);
}

#[test]
fn it_takes_the_last_commit_or_the_step_asked_for() {
    let folder = scratch();
    let run = &folder.path().join("run");
    assert_eq!((resume(run, None), run.exists()), (Ok((0, String::new())), false));
    save_steps(run, &Retention::new(), &[10, 20, 30]);
    assert_eq!([None, Some(20)].map(|step| resume(run, step).unwrap().0), [30, 20]);
    assert_says(resume(run, Some(25)).unwrap_err(), &["no checkpoint of step 25", "30, 20, 10"]);
    save_steps(run, &Retention::new(), &[15]);
    assert_says(format!("{:?}", resume(run, None)), &["Ok((15", "committed after step 30"]);
    assert_says(
        resume(&run.join("step-00000010"), None).unwrap_err(),
        &["one checkpoint, not a run"],
    );
}

#[test]
fn every_kind_of_damage_falls_back_loudly() {
    let folder = scratch();
    let (run, manifest) =
        (folder.path(), |step: u64| folder.path().join(format!("step-{step:08}/manifest.pb")));
    save_steps(run, &Retention::new(), &[1, 2, 3, 4, 5]);
    flip(run, 5);
    fs::remove_file(manifest(4)).unwrap();
    fs::write(manifest(3), "").unwrap();
    fs::remove_file(data_file(&run.join("step-00000002"), 0)).unwrap();
    let (step, notes) = resume(run, None).unwrap();
    assert_eq!((step, resume(run, Some(3)).unwrap().0), (1, 1));
    assert_says(
        notes,
        &[
            "fell back to step 1",
            "checksum mismatch",
            "manifest.pb is missing",
            "cut short",
            ".data is missing",
        ],
    );
    assert_eq!(
        Vec::from_iter(shardkeep::ls(run).unwrap().iter().map(|it| it.problem.is_some())),
        [false, true, true, true, true]
    );

    flip(run, 1);
    let error = resume(run, None).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert_says(error, &["every checkpoint", "step-00000001", "step-00000005"]);
}

#[test]
fn a_damaged_checkpoint_does_not_count_as_kept_unless_it_is_repaired() {
    for (repaired, kept) in [(false, [10, 30]), (true, [20, 30])] {
        let (folder, keep) = (scratch(), Retention::new().keep_last(2));
        save_steps(folder.path(), &keep, &[10, 20]);
        flip(folder.path(), 20);
        assert_eq!(resume(folder.path(), None).unwrap().0, 10);
        if repaired {
            flip(folder.path(), 20);
        }
        save_steps(folder.path(), &keep, &[30]);
        assert_eq!(steps_in(folder.path()), kept);
    }
}

#[test]
fn only_damage_causes_a_fallback() {
    let (store, run) = (SimulatedStore::default(), Path::new("/run"));
    on_ranks(2, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(&store), comm, run, &Retention::new())?;
        [1, 2]
            .iter()
            .try_for_each(|&step| checkpointer.save(step, &trainee.at(step))?.wait().map(drop))
    });
    for (file, kind) in [
        ("rank-00001", io::ErrorKind::PermissionDenied),
        ("rank-00001", io::ErrorKind::TimedOut),
        ("manifest", io::ErrorKind::PermissionDenied),
    ] {
        let refusing = store.with_hook(move |operation, path| {
            let is_hit = operation == Operation::Read
                && path.to_string_lossy().contains(&format!("step-00000002/{file}"));
            if is_hit { Fate::Fail(kind) } else { Fate::Fine }
        });
        assert_eq!(
            shared_error(2, |comm| resumed(&on_store(&refusing), comm, run, &Retention::new())
                .map(drop))
            .io_kind(),
            Some(kind)
        );
    }
    let error = shared_error(2, |comm| {
        on_store(&store)
            .checkpointer(comm, run, on_demand(), Retention::new())?
            .resume(&mut State::new())
    });
    assert_eq!(error.kind(), ErrorKind::Mismatch);
}

#[test]
fn a_job_that_did_not_resume_may_not_save_over_a_run() {
    let folder = scratch();
    save_steps(folder.path(), &Retention::new(), &[10]);
    let before = contents(&folder.path().join("step-00000010"));
    let error = shared_error(2, |comm| {
        let (mut checkpointer, mut trainee) = (
            Options::new().checkpointer(comm, folder.path(), on_demand(), Retention::new())?,
            Trainee::small(comm),
        );
        assert!(checkpointer.step(1, || trainee.state()).is_err(), "the first step should tell");
        assert!(checkpointer.resume(&mut State::new()).is_err());
        checkpointer.save(10, &trainee.at(99))
    });
    assert_says(error, &["did not resume"]);
    assert_eq!(contents(&folder.path().join("step-00000010")), before);
}

#[test]
fn a_fallback_stays_on_the_line_that_a_rollback_chose() {
    for breaks_manifest in [false, true] {
        let folder = scratch();
        save_steps(folder.path(), &Retention::new(), &[20, 30, 40, 100]);
        on_ranks(2, |comm| {
            let (mut checkpointer, mut trainee, _) =
                resumed(&Options::new(), comm, folder.path(), &Retention::new())?;
            checkpointer.resume_at(30, &mut trainee.state())?;
            checkpointer.save(45, &trainee.at(45))?.wait()
        });
        match breaks_manifest {
            true => fs::write(folder.path().join("step-00000045/manifest.pb"), "").unwrap(),
            false => flip(folder.path(), 45),
        }
        assert_says(
            resume(folder.path(), None).unwrap().1,
            &["fell back to step 30", "step-00000045"],
        );
        assert_eq!(resume(folder.path(), Some(100)).unwrap().0, 100);
    }
}

#[test]
fn marks_from_an_unfinished_copy_cost_no_checkpoint() {
    let (folder, keep) = (scratch(), Retention::new().keep_every(10));
    save_steps(folder.path(), &keep, &[10, 20, 30]);
    [10, 20, 30].iter().for_each(|&step| flip(folder.path(), step));
    resume(folder.path(), None).unwrap_err();
    [10, 30].iter().for_each(|&step| flip(folder.path(), step));
    save_steps(folder.path(), &keep, &[40]);
    assert_eq!(steps_in(folder.path()), [10, 30, 40]);
}

#[test]
fn what_only_looks_like_a_new_run_is_an_error() {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    fs::write(at("file"), "").unwrap();
    std::os::unix::fs::symlink(at("unmounted"), at("link")).unwrap();
    save_steps(&at("lost"), &Retention::new(), &[1]);
    fs::rename(
        at("lost/step-00000001/manifest.pb"),
        at("lost/step-00000001/manifest.9-00000000.pending"),
    )
    .unwrap();
    fs::create_dir(at("linked")).unwrap();
    std::os::unix::fs::symlink(at("unmounted"), at("linked/step-1")).unwrap();
    for name in ["file", "link", "link/run", "lost", "linked"] {
        assert!(resume(&at(name), None).is_err(), "{name}");
    }
}
