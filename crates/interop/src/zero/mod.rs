//! DeepSpeed's ZeRO, stages 1 to 3, as a model and an optimizer whose state goes by parameter name.

mod buffers;
mod files;
mod flat;
mod model;
mod optimizer;
mod read;

pub(crate) use read::read;
