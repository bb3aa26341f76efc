//! A host whose cached listings are from each moment of other hosts' jobs, on the simulated store.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use shardkeep::{Communicator, ErrorKind, Options, Retention};
use shardkeep_tests::assert_says;
use shardkeep_tests::below::{prune, store_of};
use shardkeep_tests::cached_listings::Host;
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{each, job_alone, on_store, resumed};

const RUN: &str = "/run";

fn train(options: &Options, keep: &Retention, steps: &[u64]) -> shardkeep::Result<u64> {
    let (step, version) = job_alone(options, RUN.as_ref(), keep, each(steps.iter().copied()))?;
    assert_eq!(step, version);
    Ok(step)
}

fn list_everything(host: &Options) {
    for name in store_of(host, RUN).list(RUN.as_ref()).unwrap_or_default() {
        store_of(host, RUN).list(&Path::new(RUN).join(name)).ok();
    }
}

/// Three jobs reach step 5. Calls `case` with the store, and a host that listed it on the way.
fn for_each_moment(keep: &Retention, can_expire: bool, case: impl Fn(&SimulatedStore, &Options)) {
    for moment in 0.. {
        let (store, changes) = (SimulatedStore::default(), Arc::new(AtomicUsize::new(0)));
        let host = Host::options(&store, can_expire);
        let (lister, counter) = (host.clone(), changes.clone());
        let others = on_store(&store.with_hook(move |operation, _| {
            use Operation::{Create, MakeFolder, Remove, RemoveFolder, Rename};
            if matches!(operation, Create | MakeFolder | Remove | RemoveFolder | Rename)
                && counter.fetch_add(1, SeqCst) == moment
            {
                list_everything(&lister);
            }
            Fate::Fine
        }));
        for steps in [&[1, 2][..], &[3, 3], &[4, 5]] {
            train(&others, keep, steps).unwrap();
        }
        if changes.load(SeqCst) <= moment {
            return println!("{moment} moments");
        }
        case(&store, &host);
    }
}

#[test]
fn a_resume_finds_the_newest_step_and_its_saves_come_after_that() {
    for keep in [Retention::new(), Retention::new().keep_last(1)] {
        for can_expire in [true, false] {
            for_each_moment(&keep, can_expire, |store, host| {
                assert_eq!(host.read(RUN).unwrap().step(), Some(5), "{store:#?}");
                assert_eq!(train(host, &keep, &[6, 7]), Ok(5), "{store:#?}");
                assert_eq!(train(&on_store(store), &keep, &[]), Ok(7), "{store:#?}");
                for saved in on_store(store).ls(RUN).unwrap() {
                    assert_eq!(saved.problem, None, "{store:#?}");
                }
            });
        }
    }
}

#[test]
fn a_prune_from_a_stale_listing_keeps_the_newest_step_whole() {
    for can_expire in [true, false] {
        for_each_moment(&Retention::new(), can_expire, |store, host| {
            let keep = Retention::new().keep_last(1);
            prune(host, RUN, &keep).unwrap();
            assert_eq!(train(&on_store(store), &keep, &[]), Ok(5));
            if can_expire {
                assert_eq!(store.files().len(), 3, "{store:#?}");
            }
        });
    }
}

#[test]
fn a_replaced_job_learns_so_however_many_jobs_its_listing_hides() {
    let (run, keep) = (Path::new(RUN), Retention::new().keep_last(1));
    for (successors, kind) in
        [(1, ErrorKind::Superseded), (10, ErrorKind::Superseded), (30, ErrorKind::Storage)]
    {
        let (store, comm) = (SimulatedStore::default(), Communicator::solo());
        let host = Host::options(&store, false);
        let (mut old, mut trainee, _) = resumed(&host, &comm, run, &keep).unwrap();
        old.save(1, &trainee.at(1)).unwrap().wait().unwrap();
        for step in 2..2 + successors {
            train(&on_store(&store), &keep, &[step]).unwrap();
        }
        let error = old.save(99, &trainee.at(99)).unwrap().wait().unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        match train(&host, &keep, &[]) {
            Ok(step) => assert_eq!(step, 1 + successors),
            Err(error) => assert_says(error, &["listing of /run is out of date"]),
        }
        assert_eq!(train(&on_store(&store), &keep, &[]), Ok(1 + successors));
    }
}

#[test]
fn a_manifest_that_is_listed_and_does_not_open_is_not_passed_over() {
    let (store, keep) = (SimulatedStore::default(), Retention::new());
    train(&on_store(&store), &keep, &[1, 2]).unwrap();
    let remembers_absence = store.with_hook(|operation, path| {
        let is_hit = operation == Operation::Open && path.ends_with("step-00000002/manifest.pb");
        if is_hit { Fate::Fail(std::io::ErrorKind::NotFound) } else { Fate::Fine }
    });
    assert_says(train(&on_store(&remembers_absence), &keep, &[]).unwrap_err(), &["cannot open it"]);
}

/// It resumes from step 1, and stalls while the owner goes on to step 9, or while a new job does.
#[test]
fn a_job_that_stalls_at_any_moment_puts_no_older_work_ahead_of_newer() {
    let (run, keep) = (Path::new(RUN), Retention::new().keep_last(1));
    for is_new_job in [false, true] {
        for moment in 0.. {
            let (store, comm) = (SimulatedStore::default(), Communicator::solo());
            let (mut owner, mut trainee, _) =
                resumed(&on_store(&store), &comm, run, &keep).unwrap();
            owner.save(1, &trainee.at(1)).unwrap().wait().unwrap();
            let (plain, rules, reached) =
                (on_store(&store), keep.clone(), Arc::new(Mutex::new(None)));
            let (rival, outcome) = (Mutex::new((0, owner, trainee)), reached.clone());
            let stalling = store.with_hook(move |_, _| {
                let (calls, owner, trainee) = &mut *rival.lock().unwrap();
                if *calls == moment {
                    *outcome.lock().unwrap() = Some(match is_new_job {
                        true => train(&plain, &rules, &[9]).is_ok(),
                        false => owner.save(9, &trainee.at(9)).unwrap().wait().is_ok(),
                    });
                }
                *calls += 1;
                Fate::Fine
            });
            let comm = Communicator::solo();
            let (mut stalled, mut trainee, resumed) =
                resumed(&on_store(&stalling), &comm, run, &keep).unwrap();
            assert_ne!(resumed.step, 0, "moment {moment}");
            let next = resumed.step + 1;
            let saved = stalled.save(next, &trainee.at(next)).and_then(|save| save.wait());
            assert!(
                saved.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Superseded),
                "{saved:?}"
            );
            let Some(has_reached) = *reached.lock().unwrap() else { break };
            let expected = if has_reached { next.max(9) } else { next };
            assert_eq!(train(&on_store(&store), &keep, &[]), Ok(expected), "moment {moment}");
        }
    }
}
