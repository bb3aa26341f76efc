//! CUDA's driver API.

pub(crate) mod context;
pub(crate) mod copy_queue;
pub(crate) mod events;
pub(crate) mod library;
