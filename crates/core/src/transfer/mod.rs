//! Moving boxes between the memories of ranks.

mod gpu_wait;
mod host;
mod nccl;
mod nccl_setup;

pub(crate) use host::{ByHolder, HostTransfer};
pub(crate) use nccl_setup::SharedNccl;
