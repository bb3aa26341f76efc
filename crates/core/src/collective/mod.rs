//! How ranks act together: votes among all of them, and requests between two.

mod requests;
mod vote;

pub(crate) use requests::{Received, Request, Requests, Topic, abort, payload_buffer};
pub(crate) use vote::Service;
pub use vote::{Collective, Sendable};
