//! Conversion between the manifest's types and the schema's messages.

mod decode;
mod encode;

pub(crate) use decode::{decode, decode_commit};
pub(crate) use encode::encode;

use crate::{Result, invalid};

#[allow(clippy::all)]
pub(crate) mod proto {
    include!(concat!(env!("OUT_DIR"), "/shardkeep.rs"));
}

pub(crate) fn checksum_from_wire(bytes: &[u8]) -> Result<u128> {
    bytes
        .try_into()
        .map(u128::from_le_bytes)
        .map_err(|_| invalid("a checksum has the wrong length"))
}
