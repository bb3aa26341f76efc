//! Conversions for this project's own tests, which also reach below the stable API.

use shardkeep_core as core;

use crate::communicator::Communicator;
use crate::options::Options;
use crate::state::State;

impl From<core::Settings> for Options {
    fn from(settings: core::Settings) -> Self {
        Self(settings)
    }
}

impl From<Options> for core::Settings {
    fn from(options: Options) -> Self {
        options.0
    }
}

impl From<core::Communicator> for Communicator {
    fn from(comm: core::Communicator) -> Self {
        Self(comm)
    }
}

impl From<&Communicator> for core::Communicator {
    fn from(comm: &Communicator) -> Self {
        comm.0.clone()
    }
}

impl<'a> From<State<'a>> for core::State<'a> {
    fn from(state: State<'a>) -> Self {
        state.0
    }
}
