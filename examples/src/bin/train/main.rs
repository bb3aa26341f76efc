//! Trains a small network with dropout and ZeRO-style Adam, and checkpoints it with shardkeep.
//!
//! Every rank has all parameters, its own share of Adam's moments, and its own dropout generator.

mod job;
mod network;

use std::num::NonZero;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use shardkeep::{
    Checkpointer, Communicator, Flat, Layout, Mesh, Result, Retention, Schedule, State, Step,
};

use job::AllReduce;
use network::{PARAMETERS, TENSORS};

const GLOBAL_BATCH: u64 = 96;

#[derive(Parser)]
#[command(about = "Trains a small classifier, under mpirun or on threads")]
struct Arguments {
    /// Train until this step
    #[arg(long, default_value_t = 100)]
    steps: u64,
    /// Start from this checkpoint, whatever its world size
    #[arg(long)]
    resume: Option<PathBuf>,
    /// Save here at the end
    #[arg(long)]
    save: Option<PathBuf>,
    /// Keep a run here: resume from it, save every 20 steps and on SIGTERM or SIGUSR1, and prune it
    #[arg(long, conflicts_with = "resume")]
    run: Option<PathBuf>,
    /// Run this many ranks as threads, without MPI
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

struct Trainer {
    mesh: Mesh,
    flat: Flat,
    /// This rank's part of the flat parameters, which may end in padding.
    share: Range<usize>,
    parameters: Vec<f32>,
    mean: Vec<f32>,
    variance: Vec<f32>,
    rng: ChaCha8Rng,
    step: u64,
}

impl Trainer {
    fn new(comm: &Communicator) -> Result<Self> {
        let mesh = Mesh::new([("dp", comm.size())]);
        let flat = TENSORS
            .iter()
            .fold(Flat::new(&mesh, "dp"), |flat, (name, shape)| flat.tensor(*name, shape));
        let share = flat.range(comm.rank())?;
        let (mean, variance) = (vec![0.0; share.len()], vec![0.0; share.len()]);
        let (parameters, rng) =
            (network::initial_parameters(), ChaCha8Rng::seed_from_u64(comm.rank() as u64));
        Ok(Self { mesh, flat, share, parameters, mean, variance, rng, step: 0 })
    }

    /// Everything that a resumed run needs. The same description serves saving and loading.
    fn state(&mut self) -> State<'_> {
        let (mut state, mut rest) = (State::new(), &mut self.parameters[..]);
        for (name, shape) in TENSORS {
            let tensor =
                rest.split_off_mut(..shape.iter().product()).expect("the tensors fill the vector");
            state.tensor(["model", name], tensor, shape, Layout::on(&self.mesh));
        }
        state.flat(["optim", "mean"], &mut self.mean, &self.flat);
        state.flat(["optim", "variance"], &mut self.variance, &self.flat);
        state.rng("rng", &mut self.rng, ChaCha8Rng::seed_from_u64);
        state.value("step", &mut self.step);
        state
    }

    /// Returns the batch's mean loss.
    fn train_step(&mut self, comm: &Communicator, all_reduce: AllReduce<'_>) -> f32 {
        let (mut gradient, mut loss) = (vec![0.0; PARAMETERS], [0.0]);
        for row in (comm.rank() as u64..GLOBAL_BATCH).step_by(comm.size()) {
            let sample = network::sample(self.step * GLOBAL_BATCH + row);
            loss[0] += network::backward(&self.parameters, &mut gradient, sample, &mut self.rng);
        }
        all_reduce(&mut gradient);
        all_reduce(&mut loss);
        self.step += 1;

        let (rate, beta1, beta2, step) = (3e-3, 0.9f32, 0.999f32, self.step as f32);
        let mut update = vec![0.0; PARAMETERS];
        let moments = self.mean.iter_mut().zip(&mut self.variance);
        for (at, (mean, variance)) in
            (self.share.start..self.share.end.min(PARAMETERS)).zip(moments)
        {
            let slope = gradient[at] / GLOBAL_BATCH as f32;
            *mean += (1.0 - beta1) * (slope - *mean);
            *variance += (1.0 - beta2) * (slope * slope - *variance);
            let spread = (*variance / (1.0 - beta2.powf(step))).sqrt() + 1e-8;
            update[at] = rate * *mean / (1.0 - beta1.powf(step)) / spread;
        }
        all_reduce(&mut update);
        self.parameters.iter_mut().zip(update).for_each(|(parameter, update)| *parameter -= update);
        loss[0] / GLOBAL_BATCH as f32
    }
}

fn train(arguments: &Arguments, comm: &Communicator, all_reduce: AllReduce<'_>) -> Result<()> {
    let say = |line: String| {
        if comm.rank() == 0 {
            println!("{line}");
        }
    };
    let mut trainer = Trainer::new(comm)?;
    if let Some(path) = &arguments.resume {
        let report = shardkeep::load(comm, &mut trainer.state(), path)?;
        say(format!("resumed at step {} on {} ranks from {report}", trainer.step, comm.size()));
    }
    let (schedule, retention) =
        (Schedule::new().every_steps(20), Retention::new().keep_last(2).keep_best(1));
    let mut checkpointer = arguments
        .run
        .as_ref()
        .map(|run| Checkpointer::new(comm, run, schedule, retention))
        .transpose()?;
    if let Some(checkpointer) = &mut checkpointer
        && let Some(report) = checkpointer.resume(&mut trainer.state())?.report
    {
        say(format!("resumed at step {} on {} ranks from {report}", trainer.step, comm.size()));
    }
    while trainer.step < arguments.steps {
        let loss = trainer.train_step(comm, all_reduce);
        if trainer.step == 1 || trainer.step % 20 == 0 {
            say(format!("step {:4}  loss {loss:.4}", trainer.step));
        }
        let step = Step::new(trainer.step).metric(f64::from(loss));
        if let Some(checkpointer) = &mut checkpointer
            && checkpointer.step(step, || trainer.state())?.stop
        {
            say(format!("stopped after saving step {}", trainer.step));
            break;
        }
    }
    checkpointer.map(Checkpointer::finish).transpose()?;
    if let Some(path) = &arguments.save {
        say(format!("saved {}", shardkeep::save(comm, &trainer.state(), path)?));
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let train = |comm: &Communicator, all_reduce: AllReduce<'_>| {
        train(&arguments, comm, all_reduce).inspect_err(|error| {
            if comm.rank() == 0 || error.kind() == shardkeep::ErrorKind::Communication {
                eprintln!("error: {error}");
            }
        })
    };
    let outcome = match arguments.threads {
        #[cfg(feature = "mpi")]
        None => job::under_mpi(train),
        threads => job::on_threads(threads.map_or(1, usize::from), train),
    };
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
