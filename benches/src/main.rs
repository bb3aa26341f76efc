//! Times shardkeep under `mpirun`, each job beside the machine's limit for it. `scripts/bench` runs it.

mod limits;
mod shards;
mod timings;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Parser;
use shardkeep::{Checkpointer, Communicator, Compression, Options, Retention, Schedule, State};

use limits::{METHODS, evict};
use shards::Shards;
use timings::Timings;

const IDLE_STEPS: u32 = 100;

type Outcome = Result<(), Box<dyn std::error::Error>>;

const COMPRESSIONS: [(&str, Compression); 3] =
    [("auto", Compression::Auto), ("none", Compression::None), ("zstd", Compression::Zstd)];

#[derive(Parser)]
struct Arguments {
    /// A checkpoint with the state
    state: PathBuf,
    /// A scratch folder on the store to measure
    folder: PathBuf,
    /// How often to time each job
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only load what an earlier run, on another number of ranks, saved
    #[arg(long)]
    load_only: bool,
}

struct Bench<'a> {
    comm: Communicator,
    timings: Timings<'a>,
    shards: Shards,
    /// The target of the plain copy.
    copy: Vec<u8>,
    folder: &'a Path,
    /// The stored share of the raw size, for each compression.
    sizes: [f64; 3],
}

impl Bench<'_> {
    fn raw_file(&self) -> PathBuf {
        self.folder.join(format!("raw-{}", self.comm.rank()))
    }

    /// Rank 0 does something that is not timed.
    fn prepare(&self, work: impl FnOnce() -> std::io::Result<()>) -> Outcome {
        self.timings.meet();
        if self.comm.rank() == 0 {
            work()?;
            rustix::fs::sync();
        }
        self.timings.meet();
        Ok(())
    }

    fn saves(&mut self) -> Outcome {
        let path = self.raw_file();
        for method in METHODS {
            fs::remove_file(&path).ok();
            self.prepare(|| Ok(()))?;
            self.timings.time(&format!("write and sync, {}", method.name), || {
                method.write(&path, self.shards.bytes())
            })?;
        }
        for (at, (name, compression)) in COMPRESSIONS.into_iter().enumerate() {
            let (path, options) = (self.folder.join(name), Options::new().compression(compression));
            self.prepare(|| if path.exists() { fs::remove_dir_all(&path) } else { Ok(()) })?;
            let report = self.timings.time(&format!("save, {name}"), || {
                options.save(&self.comm, &self.shards.state(), &path)
            })?;
            self.sizes[at] = report.stored_bytes as f64 / report.raw_bytes as f64;
        }
        Ok(())
    }

    fn background(&mut self) -> Outcome {
        let (path, len) = (self.folder.join("background"), self.shards.bytes().len());
        self.copy.resize(len, 1);
        self.timings.time("memcpy of the shard", || self.copy.copy_from_slice(self.shards.bytes()));
        // Timed by the report, because the ranks' next barrier would compete with the save itself.
        self.timings.meet();
        let report = shardkeep::async_save(&self.comm, &self.shards.state(), &path)?.wait()?;
        self.timings.add("background save, stall", report.stall);

        let mut checkpointer = Checkpointer::new(
            &self.comm,
            self.folder.join("run"),
            Schedule::new(),
            Retention::new(),
        )?;
        let mut in_steps = Duration::ZERO;
        for step in 0..=IDLE_STEPS {
            std::thread::sleep(Duration::from_millis(5));
            self.timings.meet();
            let started = Instant::now();
            let _ = checkpointer.step(u64::from(step), State::new)?;
            in_steps += if step > 0 { started.elapsed() } else { Duration::ZERO };
        }
        self.timings.add("idle step", in_steps / IDLE_STEPS);
        checkpointer.finish()?;
        Ok(())
    }

    fn loads(&mut self) -> Outcome {
        let path = self.raw_file();
        for method in METHODS {
            self.prepare(|| evict(self.folder))?;
            self.timings.time(&format!("cold read, {}", method.name), || method.read(&path))?;
        }
        for (name, _) in COMPRESSIONS {
            self.prepare(|| evict(self.folder))?;
            self.shards.clear();
            let job = format!("cold load on {}, {name}", self.comm.size());
            self.timings.time(&job, || {
                shardkeep::load(&self.comm, &mut self.shards.state(), self.folder.join(name))
            })?;
            self.shards.check()?;
        }
        Ok(())
    }

    fn gather(&mut self) -> Outcome {
        let len = if self.comm.rank() == 0 { self.shards.total_bytes } else { 0 };
        // A virtual machine is slow to hand out memory that has lain unused, so neither job goes first.
        limits::copy_to_new_memory(self.shards.bytes(), len)?;
        self.timings.time("one copy into new memory", || {
            limits::copy_to_new_memory(self.shards.bytes(), len)
        })?;
        let tree = self
            .timings
            .time("gather to rank 0", || shardkeep::gather(&self.comm, &self.shards.state(), 0))?;
        self.shards.clear();
        self.timings.time("scatter from rank 0", || {
            shardkeep::scatter(&self.comm, tree.as_ref(), &mut self.shards.state(), 0)
        })?;
        self.shards.check()
    }

    fn print(&self, arguments: &Arguments) {
        let (size, total) = (self.comm.size(), self.shards.total_bytes as f64 / 1e9);
        println!(
            "{total:.2} GB on {size} MPI ranks; seconds over {} rounds\n{}",
            arguments.rounds,
            Timings::heading()
        );
        for (name, _) in COMPRESSIONS.iter().filter(|_| !arguments.load_only) {
            println!("{}", self.timings.row(&format!("save, {name}"), "write and sync"));
        }
        for (name, _) in COMPRESSIONS {
            println!("{}", self.timings.row(&format!("cold load on {size}, {name}"), "cold read"));
        }
        if !arguments.load_only {
            println!("{}", self.timings.row("gather to rank 0", "one copy"));
            println!("{}", self.timings.row("scatter from rank 0", "one copy"));
            println!("{}", self.timings.row("background save, stall", "memcpy"));
            println!(
                "a checkpointer's step with no save: {:.0} microseconds",
                self.timings.spread("idle step")[1] * 1e6
            );
            let [auto, none, zstd] = self.sizes;
            println!("size, as a share of raw: auto {auto:.3}, none {none:.3}, zstd {zstd:.3}");
        }
        println!();
    }
}

fn main() -> Outcome {
    let arguments = Arguments::parse();
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple)
        .ok_or("MPI has already started")?;
    let world = universe.world();
    run(&arguments, &world).inspect_err(|_| std::mem::forget(universe))
}

fn run(arguments: &Arguments, world: &mpi::topology::SimpleCommunicator) -> Outcome {
    let comm = Communicator::adopt(world)?;
    let shards = Shards::load(&comm, &arguments.state)?;
    let mut bench = Bench {
        comm,
        timings: Timings::new(world),
        shards,
        copy: Vec::new(),
        folder: &arguments.folder,
        sizes: [0.0; 3],
    };

    if arguments.load_only {
        METHODS[0].write(&bench.raw_file(), bench.shards.bytes())?;
    }
    // Jobs take turns with their limits, so that a slow spell of the machine falls on both.
    for _ in 0..arguments.rounds {
        if !arguments.load_only {
            bench.saves()?;
            bench.gather()?;
            bench.background()?;
        }
        bench.loads()?;
    }

    if bench.comm.rank() == 0 {
        bench.print(arguments);
    }
    Ok(())
}
