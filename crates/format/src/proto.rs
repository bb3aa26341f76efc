//! The messages that prost generates from the schema.

#![allow(clippy::all)]

include!(concat!(env!("OUT_DIR"), "/shardkeep.rs"));
