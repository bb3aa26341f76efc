//! Files on a mounted file system.

mod caches;
mod deadline;
mod file;
mod store;
mod system;
mod timed;

pub use deadline::cpu_time;
pub use store::LocalStore;
pub(crate) use timed::TimedStore;
