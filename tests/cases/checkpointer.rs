//! When a checkpointer saves, and how two jobs share a folder.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardkeep::{Communicator, ErrorKind, Options, Retention, Schedule, Step};
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_demand, on_store, resumed};
use shardkeep_tests::{assert_says, on_ranks, shared_error};

/// The steps at which each of three ranks began a save.
fn saved_steps(
    schedule: Schedule,
    steps: &[Step],
    pause: impl Fn(usize, usize) -> u64 + Sync,
) -> Vec<Vec<u64>> {
    let options = on_store(&SimulatedStore::default()).timeout(Duration::from_secs(2));
    on_ranks(3, |comm| {
        let (mut checkpointer, mut saves) =
            (options.checkpointer(comm, "/run", schedule.clone(), Retention::new())?, Vec::new());
        let mut trainee = Trainee::small(comm);
        for (turn, &step) in steps.iter().enumerate() {
            std::thread::sleep(Duration::from_millis(pause(comm.rank(), turn)));
            saves.extend(checkpointer.step(step, || trainee.state())?.save);
        }
        checkpointer.finish()?;
        saves.iter().map(|save| Ok(save.wait()?.step.unwrap())).collect()
    })
}

#[test]
fn it_saves_on_passing_a_multiple_and_at_epoch_ends() {
    let steps = [0, 4, 5, 9, 12, 13, 14, 15].map(|step| Step::new(step).epoch_end(step == 13));
    assert_eq!(saved_steps(on_demand().every_steps(5), &steps, |_, _| 0), [[5, 12, 15]; 3]);
    assert_eq!(
        saved_steps(
            on_demand().every_steps(14).every_epoch(true).background(false),
            &steps,
            |_, _| 0
        ),
        [[13, 14]; 3]
    );
}

#[test]
fn ranks_agree_on_time_however_their_steps_fall() {
    let steps = Vec::from_iter((1..=40).map(Step::new));
    let saved = saved_steps(on_demand().every(Duration::from_millis(40)), &steps, |rank, turn| {
        ((rank * 7 + turn * 3) % 11) as u64
    });
    assert!(saved[0].len() >= 2 && saved.iter().all(|steps| *steps == saved[0]), "{saved:?}");
    assert_eq!(saved_steps(on_demand().every(Duration::MAX), &steps, |_, _| 0), [[0; 0]; 3]);
}

#[test]
fn a_step_longer_than_the_timeout_is_no_failure() {
    // Rank 2 is late for step 2, as with an evaluation; the others are held up after it, as in a collective.
    let pause = |rank, turn| if turn == 2 - rank / 2 { 3000 } else { 0 };
    assert_eq!(
        saved_steps(on_demand().every_steps(4), &[1, 2, 3, 4].map(Step::new), pause),
        [[4]; 3]
    );
}

#[test]
fn one_ranks_request_stops_all_at_one_durable_step() {
    let store = SimulatedStore::default();
    let stops = on_ranks(3, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(&store), comm, Path::new("/run"), &Retention::new())?;
        for step in 1..100 {
            if (step, comm.rank()) == (5, 2) {
                checkpointer.request_stop();
            }
            if checkpointer.step(step, || trainee.at(step))?.stop {
                return on_store(&store.disk().after_power_cut(|| false))
                    .read("/run")?
                    .value::<u64>("version");
            }
        }
        Ok(0)
    });
    assert_eq!((stops, on_store(&store).ls("/run").unwrap().len()), (vec![6; 3], 1));
}

#[test]
fn a_failed_save_surfaces_at_the_same_step_on_every_rank() {
    let full = SimulatedStore::default().with_hook(|operation, path| {
        if operation == Operation::Write && path.extension().is_some() {
            Fate::Fail(io::ErrorKind::StorageFull)
        } else {
            Fate::Fine
        }
    });
    let failures = on_ranks(3, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(&full), comm, Path::new("/run"), &Retention::new())?;
        let save = checkpointer.save(1, &trainee.at(1))?;
        while !save.is_done() {
            std::thread::yield_now();
        }
        let failure = (2..9).find_map(|step| {
            Some((step, checkpointer.step(step, || trainee.at(step)).err()?.kind()))
        });
        checkpointer.save(9, &trainee.at(9))?;
        Ok((failure, checkpointer.finish().unwrap_err().kind()))
    });
    assert_eq!(failures, [(Some((3, ErrorKind::Storage)), ErrorKind::Storage); 3]);
}

#[test]
fn ranks_that_are_out_of_step_or_set_up_differently_are_told() {
    let options = on_store(&SimulatedStore::default());
    let error = shared_error(2, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&options, comm, Path::new("/run"), &Retention::new())?;
        (1..9).try_for_each(|step| {
            checkpointer.step(step + comm.rank() as u64, || trainee.state()).map(drop)
        })
    });
    assert_says(error, &["out of step", "rank 0 was at step 1", "rank 1 was at step 2"]);
    let new = |schedule: &(dyn Fn(u64) -> Schedule + Sync)| {
        shared_error(2, |comm| {
            options
                .checkpointer(comm, "/run", schedule(comm.rank() as u64), Retention::new())
                .map(drop)
        })
    };
    assert_says(new(&|rank| on_demand().every_steps(rank + 1)), &["different calls"]);
    assert_says(new(&|_| on_demand().every_steps(0)), &["at least 1"]);
}

#[test]
fn the_job_that_saved_last_owns_the_run_and_readers_disturb_nobody() {
    let (options, run, keep) =
        (on_store(&SimulatedStore::default()), Path::new("/run"), Retention::new().keep_last(1));
    let [first, second, reader] = [(); 3].map(|()| Communicator::solo());
    let (mut old, mut trainee, _) = resumed(&options, &first, run, &keep).unwrap();
    old.save(10, &trainee.at(10)).unwrap().wait().unwrap();
    assert_eq!(resumed(&options, &reader, run, &keep).unwrap().2.step, 10);
    old.save(20, &trainee.at(20)).unwrap().wait().unwrap();

    let (mut new, ..) = resumed(&options, &second, run, &keep).unwrap();
    new.save(21, &trainee.at(21)).unwrap().wait().unwrap();
    for step in [21, 30] {
        assert_eq!(
            old.save(step, &trainee.at(99)).unwrap().wait().unwrap_err().kind(),
            ErrorKind::Superseded
        );
    }
    assert_eq!(
        (options.ls(run).unwrap().len(), options.read(run).unwrap().value("version")),
        (1, Ok(21))
    );
}

#[test]
fn a_job_that_is_overtaken_at_any_moment_harms_nothing_of_its_successors() {
    let (run, keep) = (Path::new("/run"), Retention::new().keep_last(1));
    let job = move |options: &Options, saves: &[(u64, u64)]| {
        let comm = Communicator::solo();
        let (mut checkpointer, mut trainee, _) = resumed(options, &comm, run, &keep)?;
        saves.iter().try_for_each(|&(step, version)| {
            checkpointer.save(step, &trainee.at(version))?.wait().map(drop)
        })
    };
    // The successor rewrites the step that the old job is saving, the one that it prunes, or neither.
    for step in [20, 10, 15] {
        for moment in 0.. {
            let (store, calls, successor) =
                (SimulatedStore::default(), Arc::new(Mutex::new(None)), job.clone());
            let (plain, counter) = (on_store(&store), calls.clone());
            let overtake = store.with_hook(move |operation, path| {
                // From the old job's second save on.
                let mut calls = counter.lock().unwrap();
                if calls.is_some()
                    || operation == Operation::List && path.ends_with("step-00000020")
                {
                    if *calls.get_or_insert(0) == moment {
                        successor(&plain, &[(step, 777)]).unwrap();
                    }
                    *calls = calls.map(|count| count + 1);
                }
                Fate::Fine
            });
            let outcome = job(&on_store(&overtake), &[(10, 10), (20, 20)]);
            if calls.lock().unwrap().unwrap() <= moment {
                println!("step {step}: overtaken at {moment} moments");
                break;
            }
            assert!(
                outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Superseded),
                "{moment}: {outcome:?}"
            );
            let comm = Communicator::solo();
            let (_, trainee, resumed) =
                resumed(&on_store(&store), &comm, run, &Retention::new()).unwrap();
            assert_eq!((resumed.step, trainee.whole()), (step, 777), "moment {moment}: {store:#?}");
        }
    }
}

/// Keeps the text of each event's fields.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<String>>);

impl tracing::Subscriber for Events {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{field}={value:?} ")
        });
    }
    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
        tracing::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

#[test]
fn reports_name_the_slowest_rank_and_events_repeat_them() {
    let events = Events::default();
    tracing::subscriber::set_global_default(events.clone()).unwrap();
    let slow = SimulatedStore::default().with_hook(|operation, path| {
        let is_slow =
            operation == Operation::Finish && path.to_string_lossy().contains("rank-00001");
        std::thread::sleep(Duration::from_millis(if is_slow { 1000 } else { 0 }));
        Fate::Fine
    });
    let report = on_ranks(3, |comm| {
        let (mut checkpointer, mut trainee, _) =
            resumed(&on_store(&slow), comm, Path::new("/traced"), &Retention::new())?;
        checkpointer.save(8, &trainee.at(8))?.wait()
    })
    .remove(0);
    let phases = Vec::from_iter(report.phases.iter().map(|phase| phase.0)).join(" ");
    assert_eq!(
        (report.slowest_rank, report.step, phases.as_str()),
        (1, Some(8), "previous copy wait plan claim write commit sweep prune")
    );
    assert!(report.stall < report.duration);
    assert_says(
        events.0.lock().unwrap(),
        &["message=saved path=/traced/step-00000008 step=8 raw_bytes=400", "phase=\"commit\""],
    );
}

#[test]
fn a_stale_jobs_last_save_does_not_undo_its_successor() {
    let (options, run, keep) =
        (on_store(&SimulatedStore::default()), Path::new("/run"), Retention::new());
    let comms = [(); 3].map(|()| Communicator::solo());
    let (mut first, mut trainee, _) = resumed(&options, &comms[0], run, &keep).unwrap();
    first.save(10, &trainee.at(10)).unwrap().wait().unwrap();
    let [mut stale, mut successor] =
        [1, 2].map(|at| resumed(&options, &comms[at], run, &keep).unwrap().0);
    // The dying job's own last save does not block its restart.
    first.save(11, &trainee.at(11)).unwrap().wait().unwrap();
    successor.save(100, &trainee.at(100)).unwrap().wait().unwrap();
    assert_eq!(stale.save(12, &trainee.at(12)).unwrap_err().kind(), ErrorKind::Superseded);
    successor.save(110, &trainee.at(110)).unwrap().wait().unwrap();
}

#[test]
fn plain_saves_take_their_turn_and_saving_a_step_again_keeps_its_metric() {
    let (options, comm) = (on_store(&SimulatedStore::default()), Communicator::solo());
    let (mut checkpointer, mut trainee, _) =
        resumed(&options, &comm, Path::new("/run"), &Retention::new()).unwrap();
    checkpointer.save(10, &trainee.at(10)).unwrap();
    for step in [11, 12, 13] {
        options.save(&comm, &trainee.at(step), format!("/run/step-{step}")).unwrap();
    }
    checkpointer.save(Step::new(20).metric(0.5), &trainee.at(20)).unwrap();
    checkpointer.save(20, &trainee.at(20)).unwrap().wait().unwrap();
    let last = options.ls("/run").unwrap().pop().unwrap();
    assert_eq!((last.step, last.is_newest, last.metric), (20, true, Some(0.5)));
}

#[test]
fn an_earlier_failure_cancels_neither_a_due_save_nor_the_last_one() {
    let store = SimulatedStore::default().with_hook(|operation, path| {
        let fails = operation == Operation::Write
            && ["/run/step-00000002", "/run/step-00000005"].iter().any(|it| path.starts_with(it));
        if fails { Fate::Fail(io::ErrorKind::Other) } else { Fate::Fine }
    });
    on_ranks(2, |comm| {
        let mut checkpointer = on_store(&store).checkpointer(
            comm,
            "/run",
            on_demand().every_steps(3),
            Retention::new(),
        )?;
        let mut trainee = Trainee::small(comm);
        checkpointer.save(2, &trainee.at(2))?;
        checkpointer.step(3, || trainee.at(3)).unwrap_err();
        checkpointer.request_stop();
        assert!(checkpointer.step(4, || trainee.at(4))?.save.is_some());
        checkpointer.save(5, &trainee.at(5))?;
        assert!(checkpointer.step(6, || trainee.at(6))?.stop);
        assert_says(
            checkpointer.step(1, || trainee.at(1)).unwrap_err(),
            &["step 1 comes after step 6"],
        );
        checkpointer.finish()
    });
    assert_eq!(
        Vec::from_iter(on_store(&store).ls("/run").unwrap().iter().map(|saved| saved.step)),
        [4, 6]
    );
}
