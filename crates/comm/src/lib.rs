//! How ranks talk to each other.
//!
//! A [`Transport`] only carries messages. Collectives, heartbeats and deadlines are built on it
//! once, in [`Link`], so they behave alike on every transport.

mod channel;
mod error;
mod interrupt;
mod launcher;
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod multiplexer;
mod tcp;
mod threads;
mod transport;

pub use channel::Channel;
pub use error::CommError;
pub use interrupt::{is_interrupted, set_interrupt};
pub use launcher::launched_size;
pub use link::{Backoff, Link};
#[cfg(feature = "mpi")]
pub use mpi::before_mpi_ends;
pub use tcp::{Listening, Token};
pub use transport::{OutgoingMessage, Transport};
