//! Which rank holds which box of a tensor. Pure arithmetic, no I/O.
//!
//! A [`Layout`] is what one rank declares, and lowers to that rank's [`Shard`]. A [`Distribution`]
//! is the view over all ranks that a manifest records, and lowers to a checked [`Tiling`].

#![forbid(unsafe_code)]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("shardkeep supports 64-bit little-endian targets only");

mod distribution;
mod error;
mod flat;
mod grid;
mod layout;
mod mesh;
mod ranks;
mod region;
mod rule;
mod shard;
mod tiling;

pub use distribution::{Distribution, Held};
pub use error::LayoutError;
pub use flat::Flat;
pub use grid::{Grid, Spread, slab_shape, tile_shape, window_shape};
pub use layout::{Kind, Layout};
pub use mesh::{MAX_RANKS, Mesh, describe_ranks};
pub use region::{Dims, MAX_DIMS, Region, element_count, row_major_strides, unravel};
pub use rule::{Cut, FlatCut, MAX_PARTS, MAX_PIECES, Placement, Rule};
pub use shard::{Piece, Shard};
pub use tiling::{Part, Tiling};
