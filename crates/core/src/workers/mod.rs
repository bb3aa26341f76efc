//! A call's worker threads, their budget, and the record of its phases.

mod budget;
mod machine;
mod pool;
mod recorder;
mod threads;

pub use budget::Budget;
pub(crate) use machine::{cpu_set_id, host_id};
pub(crate) use pool::note_progress;
pub use pool::{Peers, Workers};
pub use recorder::{OnProgress, Recorder};
pub(crate) use threads::{spawn_background, wait_for};
