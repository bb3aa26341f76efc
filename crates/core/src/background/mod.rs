//! Saves that go on while the caller trains.

mod arena;
mod exit;
mod pending;
mod saves;
mod snapshot;

pub use pending::{PendingSave, PendingSaveExt};
pub(crate) use saves::Background;
