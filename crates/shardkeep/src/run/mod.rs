//! A run: a folder of checkpoints by step, and the job that keeps it.

mod ballot;
mod checkpointer;
mod claim;
mod listing;
mod prune;
mod resume;
mod retention;
mod schedule;
mod signals;

pub use checkpointer::{Checkpointer, Finished, Resumed, Stepped};
pub use listing::Saved;
pub use prune::{Pruned, prune};
pub use retention::{BestMode, Retention};
pub use schedule::{Schedule, Step};
pub use signals::shield_worker;
