//! Timing jobs over all ranks, and printing them beside their limits.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use mpi::collective::{CommunicatorCollectives, SystemOperation};
use mpi::topology::SimpleCommunicator;

pub struct Timings<'a> {
    world: &'a SimpleCommunicator,
    seconds: HashMap<String, Vec<f64>>,
}

impl<'a> Timings<'a> {
    pub fn new(world: &'a SimpleCommunicator) -> Self {
        Self { world, seconds: HashMap::new() }
    }

    /// Times a job from when all ranks start it until the last has finished.
    pub fn time<T>(&mut self, name: &str, job: impl FnOnce() -> T) -> T {
        self.meet();
        let started = Instant::now();
        let result = job();
        self.meet();
        self.add(name, started.elapsed());
        result
    }

    /// Records the longest of the ranks' times.
    pub fn add(&mut self, name: &str, time: Duration) {
        let mut longest = 0.0;
        self.world.all_reduce_into(&time.as_secs_f64(), &mut longest, SystemOperation::max());
        self.seconds.entry(name.to_owned()).or_default().push(longest);
    }

    /// A barrier that leaves the cores to the ranks that still work.
    pub fn meet(&self) {
        let mut barrier = self.world.immediate_barrier();
        while let Err(pending) = barrier.test() {
            barrier = pending;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// The least, the median and the most.
    pub fn spread(&self, name: &str) -> [f64; 3] {
        let mut seconds = self.seconds[name].clone();
        seconds.sort_by(f64::total_cmp);
        [seconds[0], seconds[seconds.len() / 2], seconds[seconds.len() - 1]]
    }

    pub fn heading() -> String {
        format!(
            "{:28} {:>7} {:>13} {:>7} {:>6}  limit is",
            "job", "median", "range", "limit", "ratio"
        )
    }

    /// A job beside the fastest of the timings whose names start with `limit`.
    pub fn row(&self, job: &str, limit: &str) -> String {
        let limits = self
            .seconds
            .keys()
            .filter(|name| name.starts_with(limit))
            .map(|name| (self.spread(name)[1], name));
        let (limit, how) =
            limits.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the limit was measured");
        let [least, median, most] = self.spread(job);
        format!(
            "{job:28} {median:7.3} {:>13} {limit:7.3} {:6.2}  {how}",
            format!("{least:.3}-{most:.3}"),
            median / limit
        )
    }
}
