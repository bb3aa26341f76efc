//! The manual's Rust examples, each with the names that it takes for granted.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use shardkeep::{
    Buffer, Checkpointer, Communicator, Flat, Layout, Mesh, Retention, Schedule, State, Step,
};

macro_rules! example {
    ($name:literal) => {
        include!(concat!(env!("OUT_DIR"), "/", $name, ".rs"))
    };
}

struct Trainer([f32; 1]);

impl Trainer {
    fn state(&mut self) -> State<'_> {
        let mut state = State::new();
        state.tensor("weight", &mut self.0, [1], Layout::whole());
        state
    }

    fn train_step(&mut self) -> f64 {
        self.0[0] += 1.0;
        f64::from(self.0[0])
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let comm = Communicator::mpi()?;
    example!("rust-1");

    let (mut trainer, steps) = (Trainer([0.0]), 2000);
    example!("runs-1");

    let (mut m, shape, layout, path) = (Arc::new(vec![1f32]), [1], Layout::whole(), "deferred");
    let (forward_and_backward, update) = (|| (), |m: &mut Vec<f32>| m[0] = 2.0);
    let mut state = State::new();
    example!("runs-2");

    let mesh = Mesh::new([("dp", comm.size())]);
    example!("layouts-1");
    Ok(())
}

#[expect(dead_code, reason = "it needs a GPU, so it is only compiled")]
fn on_a_gpu(
    comm: Communicator,
    local_rank: usize,
    len: usize,
    rows: Layout,
) -> Result<(), Box<dyn Error>> {
    example!("gpus-1");
    Ok(())
}
