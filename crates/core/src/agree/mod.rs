//! The rounds in which the ranks agree on one catalog of their states.

mod replicas;
mod rounds;

pub(crate) use rounds::agree;
