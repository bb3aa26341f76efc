//! A state that says which moment it is from, so that a mix of two checkpoints cannot pass for one.

use std::path::Path;
use std::sync::Arc;

use crate::simulated::SimulatedStore;
use shardkeep::{
    Checkpointer, Communicator, Layout, Options, Result, Resumed, Retention, Schedule, State,
};

use crate::{on_ranks, rows};

pub struct Trainee {
    len: usize,
    start: usize,
    layout: Layout,
    weight: Vec<u32>,
    pub version: u64,
}

impl Trainee {
    pub fn new(comm: &Communicator, len: usize) -> Self {
        let shard = rows(comm).shard([len], comm.rank()).unwrap();
        let start = shard.regions().next().map_or(0, |region| region.offset()[0]);
        let mut trainee =
            Self { len, start, layout: rows(comm), weight: vec![0; shard.len()], version: 0 };
        trainee.at(0);
        trainee
    }

    pub fn small(comm: &Communicator) -> Self {
        Self::new(comm, 100)
    }

    fn expected(&self) -> impl Iterator<Item = u32> + use<> {
        let version = self.version as u32;
        (self.start as u32..)
            .map(move |position| position.wrapping_add(version.wrapping_mul(1_000_003)))
    }

    /// Becomes `version`, and describes itself.
    pub fn at(&mut self, version: u64) -> State<'_> {
        self.version = version;
        let expected = self.expected();
        self.weight.iter_mut().zip(expected).for_each(|(element, expected)| *element = expected);
        self.state()
    }

    pub fn state(&mut self) -> State<'_> {
        let mut state = State::new();
        state
            .tensor("weight", &mut self.weight, [self.len], &self.layout)
            .value("version", &mut self.version);
        state
    }

    /// Asserts that it is all of one version, and returns that.
    pub fn whole(&self) -> u64 {
        assert!(
            self.weight.iter().zip(self.expected()).all(|(a, b)| *a == b),
            "it is not all version {}",
            self.version
        );
        self.version
    }
}

pub fn on_store(store: &SimulatedStore) -> Options {
    crate::below::options_on(Arc::new(store.clone()))
}

/// Tests share a process, so they leave its signals alone.
pub fn on_demand() -> Schedule {
    Schedule::new().on_signals(false)
}

/// A small trainee's checkpointer, resumed.
pub fn resumed(
    options: &Options,
    comm: &Communicator,
    run: &Path,
    retention: &Retention,
) -> Result<(Checkpointer, Trainee, Resumed)> {
    let (mut checkpointer, mut trainee) =
        (options.checkpointer(comm, run, on_demand(), retention.clone())?, Trainee::small(comm));
    let resumed = checkpointer.resume(&mut trainee.state())?;
    Ok((checkpointer, trainee, resumed))
}

/// One job of two ranks, which resumes and then saves each step as the version of that number.
pub fn save_steps(run: &Path, retention: &Retention, steps: &[u64]) {
    on_ranks(2, |comm| {
        let (mut checkpointer, mut trainee, _) = resumed(&Options::new(), comm, run, retention)?;
        steps.iter().try_for_each(|&step| checkpointer.save(step, &trainee.at(step)).map(drop))?;
        checkpointer.finish()
    });
}

/// A job of one rank, which resumes and then saves each step as a version. Returns the step that it
/// resumed from, and the version that it found there.
pub fn job_alone(
    options: &Options,
    run: &Path,
    retention: &Retention,
    saves: impl IntoIterator<Item = (u64, u64)>,
) -> Result<(u64, u64)> {
    let comm = Communicator::solo();
    let (mut checkpointer, mut trainee, resumed) = resumed(options, &comm, run, retention)?;
    let found = (resumed.step, trainee.whole());
    for (step, version) in saves {
        checkpointer.save(step, &trainee.at(version))?.wait()?;
    }
    Ok(found)
}

/// Each step as the version of that number.
pub fn each(steps: impl IntoIterator<Item = u64>) -> impl Iterator<Item = (u64, u64)> {
    steps.into_iter().map(|step| (step, step))
}

pub fn steps_in(run: &Path) -> Vec<u64> {
    shardkeep::ls(run).unwrap().iter().map(|saved| saved.step).collect()
}
