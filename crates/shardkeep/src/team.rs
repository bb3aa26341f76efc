//! The ranks during one call: votes, and each rank's share of its machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardkeep_comm::{CommError, Communicator as Channel, Link};
use shardkeep_store::Files;

use crate::courier::Courier;
use crate::error::ensure;
use crate::machine::place;
use crate::message::{decode, encode, joined};
use crate::{Communicator, Error, Options, Report, Result};

/// More would only contend for the memory bus.
const MOST_CORES: usize = 64;

/// Answers other ranks during a wait, and says whether there was anything to do.
pub(crate) type Serve<'a> = &'a mut dyn FnMut(&mut Link) -> Result<bool, CommError>;

/// One rank's hold on the communicator, for one call.
pub struct Team<'a> {
    pub(crate) link: MutexGuard<'a, Link>,
    /// The call's settings.
    pub options: &'a Options,
    /// Where this rank's workers find data files: the store, or rank 0.
    pub(crate) files: Arc<dyn Files>,
    pub(crate) courier: Option<Courier>,
    /// The cores that this rank may keep busy.
    pub(crate) cores: usize,
    /// Grows while this rank's workers get on.
    pub(crate) pulse: Arc<AtomicU64>,
    started: Instant,
    phases: Vec<(&'static str, Duration)>,
    /// The time spent working, not waiting for others.
    pub(crate) busy: Duration,
    /// The bytes done and to do, if several rounds of work make one stretch of progress.
    pub(crate) stretch: Option<(u64, u64)>,
    /// What the call has changed so far, to be said if the ranks lose each other now.
    pub(crate) aftermath: Option<&'static str>,
    /// For the report. All ranks have the same.
    pub(crate) notes: Vec<String>,
}

/// The error of the lowest rank that has one, and how many ranks have that same error.
#[derive(Serialize, Deserialize)]
struct Failure {
    rank: usize,
    error: Error,
    count: usize,
}

/// What ranks compare when a call opens.
#[derive(Serialize, Deserialize)]
struct Opening {
    /// Each distinct call with its settings, and the lowest rank that made it.
    calls: BTreeMap<(String, Vec<String>), usize>,
    /// The number of ranks on each set of cores.
    crowds: BTreeMap<u64, usize>,
}

impl<'a> Team<'a> {
    /// Waits for all ranks, and checks that they make the same `call`.
    pub fn open(comm: &'a Communicator, options: &'a Options, call: &str) -> Result<Self> {
        Self::on(&comm.channel, options, call)
    }

    /// Takes the channel, without meeting the other ranks.
    pub(crate) fn join(channel: &'a Channel, options: &'a Options) -> Result<Self> {
        let started = Instant::now();
        // A rank with a bad timeout must still live long enough to tell the others.
        let timeout =
            if options.timeout.is_zero() { Options::new().timeout } else { options.timeout };
        Ok(Self {
            link: channel.lock(timeout)?,
            options,
            files: options.store.clone(),
            courier: None,
            cores: 1,
            pulse: Arc::default(),
            started,
            phases: Vec::new(),
            busy: Duration::ZERO,
            stretch: None,
            aftermath: None,
            notes: Vec::new(),
        })
    }

    /// As `open`, on any channel.
    pub(crate) fn on(channel: &'a Channel, options: &'a Options, call: &str) -> Result<Self> {
        let mut team = Self::join(channel, options)?;
        let (call, place) = ((call.to_owned(), options.shared.listed()), place());
        let mine = Opening { calls: [(call, team.rank())].into(), crowds: [(place, 1)].into() };
        let crowds =
            team.reduce(options.check().map(|()| mine), Opening::merge, |all| all?.check())?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        team.cores = options.threads.unwrap_or(cores.div_ceil(crowds[&place])).min(MOST_CORES);
        team.phase("wait");
        Ok(team)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.link.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.link.size()
    }

    /// Makes an error on any rank the same error on all.
    pub fn vote<T>(&mut self, mine: Result<T>) -> Result<T> {
        self.reduce(mine.as_ref().map(drop).map_err(Error::clone), |(), ()| (), |all| all)?;
        mine
    }

    /// Runs `work` on rank 0 once all ranks are here, and gives all of them its result.
    pub fn on_first<U: Serialize + DeserializeOwned>(
        &mut self,
        work: impl FnOnce() -> Result<U>,
    ) -> Result<U> {
        self.reduce(Ok(()), |(), ()| (), |all| all.and_then(|()| work()))
    }

    /// Joins all ranks' lists, in an order that depends only on the number of ranks.
    pub fn collect<T: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        self.reduce(mine, joined, |all| all)
    }

    /// Combines all ranks' parts, and gives all of them what `finish` makes of that on rank 0.
    pub fn reduce<T: Serialize + DeserializeOwned, U: Serialize + DeserializeOwned>(
        &mut self,
        mine: Result<T>,
        combine: impl Fn(T, T) -> T,
        finish: impl FnOnce(Result<T>) -> Result<U>,
    ) -> Result<U> {
        let mut courier = self.courier.take();
        let mut pump = |link: &mut Link| courier.as_mut().map_or(Ok(false), |it| it.pump(link));
        // What the workers left must be on its way before the round can end.
        pump(&mut self.link).ok();
        let result = self.reduce_serving(mine, combine, finish, &mut pump);
        self.courier = courier;
        result
    }

    pub(crate) fn reduce_serving<
        T: Serialize + DeserializeOwned,
        U: Serialize + DeserializeOwned,
    >(
        &mut self,
        mine: Result<T>,
        combine: impl Fn(T, T) -> T,
        finish: impl FnOnce(Result<T>) -> Result<U>,
        serve: Serve<'_>,
    ) -> Result<U> {
        let (rank, size) = (self.rank(), self.size());
        let failure = |error| Failure { rank, error, count: 1 };
        let merge = |parts: Vec<Vec<u8>>| {
            let parts =
                parts.iter().map(|part| decode(part).unwrap_or_else(|error| Err(failure(error))));
            let merged = parts.fold(mine.map_err(failure), |left, right| match (left, right) {
                (Ok(left), Ok(right)) => Ok(combine(left, right)),
                (Err(left), Err(right)) => Err(left.merge(right)),
                (Err(failure), _) | (_, Err(failure)) => Err(failure),
            });
            match rank {
                0 => encode(&finish(merged.map_err(|failure| failure.into_error(size)))),
                _ => encode(&merged),
            }
        };
        let result = self
            .link
            .reduce(merge, serve)
            .map_err(|error| self.aftermath.into_iter().fold(error.into(), Error::and));
        decode(&result?)?
    }

    /// Ends a phase, which began where the one before it ended.
    pub(crate) fn phase(&mut self, name: &'static str) {
        let earlier: Duration = self.phases.iter().map(|phase| phase.1).sum();
        let time = self.started.elapsed().saturating_sub(earlier);
        tracing::debug!(target: "shardkeep", rank = self.rank(), phase = name, seconds = time.as_secs_f64());
        self.phases.push((name, time));
    }

    /// Counts a phase that came before the ranks met.
    pub(crate) fn began_earlier(&mut self, name: &'static str, time: Duration) {
        self.started -= time;
        self.phases.insert(0, (name, time));
    }

    /// Ends the call: waits for all ranks, and completes the report.
    pub fn close(&mut self, verb: &str, mut report: Report) -> Result<Report> {
        report.notes.append(&mut self.notes);
        let mine = ((self.busy, self.rank()), report.decoded_bytes);
        let ((_, slowest_rank), decoded_bytes) =
            self.reduce(Ok(mine), |a, b| (a.0.max(b.0), a.1 + b.1), |all| all)?;
        let (duration, phases) = (self.started.elapsed(), std::mem::take(&mut self.phases));
        let report =
            Report { duration, stall: duration, phases, slowest_rank, decoded_bytes, ..report };
        if self.rank() == 0 {
            let Report { step, raw_bytes, stored_bytes, .. } = report;
            let path = report.path.as_ref().map(|path| tracing::field::display(path.display()));
            let seconds = duration.as_secs_f64();
            tracing::info!(target: "shardkeep", path, step, raw_bytes, stored_bytes, seconds, slowest_rank, "{verb}");
            report.notes.iter().for_each(|note| tracing::warn!(target: "shardkeep", "{note}"));
        }
        Ok(report)
    }
}

impl Failure {
    fn merge(self, other: Self) -> Self {
        let (low, high) = if self.rank < other.rank { (self, other) } else { (other, self) };
        Self { count: low.count + if low.error == high.error { high.count } else { 0 }, ..low }
    }

    fn into_error(self, size: usize) -> Error {
        if self.count == size {
            self.error
        } else {
            self.error.about(format!("rank {}", self.rank))
        }
    }
}

impl Opening {
    fn merge(mut self, other: Self) -> Self {
        for (call, rank) in other.calls {
            self.calls.entry(call).and_modify(|lowest| *lowest = rank.min(*lowest)).or_insert(rank);
        }
        other
            .crowds
            .into_iter()
            .for_each(|(place, count)| *self.crowds.entry(place).or_default() += count);
        self
    }

    fn check(self) -> Result<BTreeMap<u64, usize>> {
        let mut calls: Vec<_> = self.calls.into_iter().map(|(call, rank)| (rank, call)).collect();
        calls.sort();
        if let [(first, (call, settings)), (second, (other_call, other_settings)), ..] = &calls[..]
        {
            ensure!(
                call == other_call,
                "the ranks make different calls: {call} on rank {first}, and {other_call} on rank {second}"
            );
            let differing = |these: &[String], those: &[String]| {
                Vec::from_iter(these.iter().filter(|it| !those.contains(it)).cloned()).join(", ")
            };
            return Err(Error::invalid(format!("the ranks give different options for {call}"))
                .and(format!("rank {first}: {}", differing(settings, other_settings)))
                .and(format!("rank {second}: {}", differing(other_settings, settings))));
        }
        Ok(self.crowds)
    }
}
