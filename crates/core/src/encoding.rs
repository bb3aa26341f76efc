//! Encoding and combining the messages that ranks send each other.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorExt, Result};

pub fn joined<T>(mut left: Vec<T>, right: Vec<T>) -> Vec<T> {
    left.extend(right);
    left
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let unreadable =
        |_| Error::invalid("a rank's message is unreadable; do all ranks run the same release?");
    postcard::from_bytes(bytes).map_err(unreadable)
}
