//! Jobs that take turns on one run from real sshfs clients, which cache listings for 20 seconds.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use shardkeep::{Communicator, ErrorKind, Options, Retention};
use shardkeep_tests::sshfs::Clients;
use shardkeep_tests::trainee::{Trainee, each, job_alone, resumed, steps_in};
use shardkeep_tests::{assert_says, on_ranks};

use crate::{JOB, shardkeep};

/// Flags of the SFTP server. The second is what a user meets who does not own the run's folder.
const WRITABLE: &str = "";
const NOT_OWNED: &str = "-P setstat,lsetstat";
const READ_ONLY: &str = "-R";

/// Returns the step that it resumed from.
fn train(run: &Path, steps: impl IntoIterator<Item = u64>) -> u64 {
    let keep = Retention::new().keep_last(2);
    let (step, version) = job_alone(&Options::new(), run, &keep, each(steps)).unwrap();
    assert_eq!(step, version);
    step
}

/// The listing that any program on that client gets, which leaves it in the cache.
fn listing(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string());
    let mut names = Vec::from_iter(names.map(Result::unwrap));
    names.sort();
    names
}

/// Makes a run look as the first release left it.
fn as_first_release(run: &Path) {
    for name in listing(run).iter().filter(|name| name.starts_with("shardkeep-generation-")) {
        fs::write(run.join(name), "0\n").unwrap();
    }
}

#[test]
fn a_restart_finds_what_another_client_saved_after_its_listing() {
    let Some(clients) = Clients::mount(&[WRITABLE, WRITABLE, NOT_OWNED]) else { return };
    for (client, is_old) in [(1, false), (1, true), (2, false), (2, true)] {
        let name = format!("run-{client}-{is_old}");
        let (a, b, served) =
            (clients.path(client, &name), clients.path(0, &name), clients.served(&name));
        train(&a, 1..=4);
        let cached = listing(&a);
        assert_eq!(train(&b, 5..=9), 4);
        if is_old {
            as_first_release(&served);
        }
        assert_eq!(listing(&a), cached, "the client should have cached its listing");
        assert_eq!(train(&a, [10, 11]), 9, "{name}");
        assert_eq!((train(&b, []), steps_in(&served)), (11, vec![10, 11]));
    }
}

#[test]
fn a_client_that_cannot_write_finds_the_newest_step_too() {
    let Some(clients) = Clients::mount(&[WRITABLE, READ_ONLY]) else { return };
    for listed_at in [0, 4] {
        let name = format!("run-{listed_at}");
        let (writer, reader) = (clients.path(0, &name), clients.path(1, &name));
        fs::create_dir(&writer).unwrap();
        train(&writer, 1..=listed_at);
        assert_eq!(train(&reader, []), listed_at);
        let cached = listing(&reader);
        for step in 5..=9 {
            train(&writer, [step]);
        }
        assert_eq!((train(&reader, []), listing(&reader)), (9, cached));
        assert_eq!(shardkeep::read(&reader).unwrap().step(), Some(9));
        assert_says(shardkeep(&reader, "verify .").expect(0).stdout, &["step-00000009 is whole"]);
    }
}

#[test]
fn plain_saves_and_loads_see_past_cached_names_and_sizes() {
    let Some(clients) = Clients::mount(&[WRITABLE, WRITABLE]) else { return };
    let save = |client, name: &str, ranks, version| {
        let path = clients.path(client, name);
        on_ranks(ranks, |comm| shardkeep::save(comm, &Trainee::small(comm).at(version), &path));
    };
    let version = |client| shardkeep::read(clients.path(client, "run")).unwrap().value("version");
    for step in 1..=4 {
        let client = step as usize % 2;
        save(client, &format!("run/step-{}", 10 - step), 1, step);
        assert_eq!([0, 1].map(version), [Ok(step), Ok(step)]);
    }
    // More ranks make a longer manifest, under a name whose size the other client knows.
    for ranks in [2, 4, 1] {
        let manifest = clients.path(1, "run/step-6/manifest.pb");
        let known = fs::metadata(&manifest).unwrap().len();
        save(0, "run/step-6", ranks, ranks as u64);
        assert_eq!(version(1), Ok(ranks as u64));
        assert_ne!(fs::metadata(&manifest).unwrap().len(), known);
    }
    assert_eq!(listing(&clients.served("run/step-6")).len(), 2);
}

#[test]
fn a_job_on_one_client_is_fenced_by_its_successor_on_the_other() {
    let Some(clients) = Clients::mount(&[WRITABLE, WRITABLE]) else { return };
    let (a, b) = (clients.path(0, "run"), clients.path(1, "run"));
    let (comms, keep) = ([(); 2].map(|()| Communicator::solo()), Retention::new().keep_last(1));
    let (mut old, mut trainee, _) = resumed(&Options::new(), &comms[0], &a, &keep).unwrap();
    old.save(4, &trainee.at(4)).unwrap().wait().unwrap();
    let (mut late, ..) = resumed(&Options::new(), &comms[1], &a, &keep).unwrap();
    train(&b, 5..=9);
    assert_eq!(late.save(5, &trainee.at(99)).unwrap_err().kind(), ErrorKind::Superseded);
    for step in [5, 9, 10] {
        let error = old.save(step, &trainee.at(99)).unwrap().wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Superseded, "{error}");
    }
    assert_eq!((train(&a, []), steps_in(&clients.served("run"))), (9, vec![8, 9]));
}

/// `SHARDKEEP_KILLS` sets the number of jobs.
#[test]
fn jobs_that_are_killed_on_two_clients_lose_nothing_durable() {
    let Some(clients) = Clients::mount(&[WRITABLE, WRITABLE]) else { return };
    let kills = std::env::var("SHARDKEEP_KILLS").map_or(30, |count| count.parse().unwrap());
    let (mut rng, mut durable) = (fastrand::Rng::with_seed(0), 0);
    fs::create_dir(clients.served("run")).unwrap();
    for kill in 0..kills {
        // The other client lists the run before this job changes it.
        listing(&clients.path((kill + 1) % 2, "run"));
        let mut job = Command::new(JOB);
        job.arg("endless-alone").arg(clients.path(kill % 2, "run")).stdout(Stdio::piped());
        let mut job = job.spawn().unwrap();
        let mut steps = BufReader::new(job.stdout.take().unwrap())
            .lines()
            .map(|line| line.unwrap().rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
        let mut said = Vec::from_iter(steps.by_ref().take(rng.usize(1..8)));
        std::thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        job.kill().unwrap();
        said.extend(steps);
        assert_eq!(job.wait().unwrap().code(), None, "job {kill} failed by itself");
        assert!((durable..=durable + 1).contains(&said[0]), "job {kill}: {said:?} after {durable}");
        durable = said[said.len() - 1];
    }
    shardkeep(&clients.served(""), "verify run").expect(0);
    println!("{kills} kills; the run reached step {durable}");
}
