//! Where files are kept. A store knows nothing of what is in them.
//!
//! A file's bytes are durable once its writer has finished, and its name once its folder is synced.

mod buffer;
mod error;
mod local;
mod medium;
mod parallel;
#[cfg(feature = "s3")]
mod s3;
mod stores;
mod traits;
mod waiting;

pub use buffer::AlignedBuffer;
pub use error::{if_there, is_absent};
pub use local::{LocalStore, cpu_time};
pub use medium::Medium;
pub use parallel::in_parallel;
#[cfg(feature = "s3")]
pub use s3::S3Store;
pub use stores::{Stores, is_url};
pub use traits::{FileReader, FileWriter, Files, SequentialReader, Store};
pub use waiting::while_waiting;
