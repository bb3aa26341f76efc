//! The transport over MPI: one that the program links, or one that another library has loaded.

mod end;
#[cfg(feature = "mpi")]
mod exit;
mod library;
#[cfg(feature = "mpi")]
mod linked;
mod transport;

pub use end::before_mpi_ends;
pub use library::{MpiConstants, MpiHandle, MpiLibrary};
