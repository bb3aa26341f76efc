//! A plain value, borrowed.

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_format::{Value, from_value, to_value};

use super::Slot;
use crate::Result;

/// A value's bytes, and its digest.
pub(super) type Encoded = (Vec<u8>, u128);

pub(crate) trait Readable: Sync {
    fn get(&self) -> Result<Value>;
}

pub(crate) trait Writable: Readable + Send {
    /// Whether `set` would succeed.
    fn check(&self, value: &Value) -> Result<()>;

    fn set(&mut self, value: &Value) -> Result<()>;
}

impl<T: Serialize + Sync> Readable for T {
    fn get(&self) -> Result<Value> {
        Ok(to_value(self)?)
    }
}

impl<T: Serialize + DeserializeOwned + Send + Sync> Writable for T {
    fn check(&self, value: &Value) -> Result<()> {
        Ok(from_value::<T>(value).map(drop)?)
    }

    fn set(&mut self, value: &Value) -> Result<()> {
        *self = from_value(value)?;
        Ok(())
    }
}

/// A reference to any serde type converts to this. A mutable one can be loaded as well as saved.
pub struct ValueRef<'a>(pub(super) Access<'a>);

pub(super) enum Access<'a> {
    Shared(&'a dyn Readable),
    Mutable(&'a mut dyn Writable),
    Slot(Slot),
}

impl ValueRef<'_> {
    pub(super) fn encode(&self) -> Result<Encoded> {
        let encode = |value: Value| Ok((value.encode()?, value.digest()));
        match &self.0 {
            Access::Shared(value) => encode((**value).get()?),
            Access::Mutable(value) => encode((**value).get()?),
            Access::Slot(slot) => slot.encode(),
        }
    }
}

impl<'a, T: Serialize + Sync> From<&'a T> for ValueRef<'a> {
    fn from(value: &'a T) -> Self {
        Self(Access::Shared(value))
    }
}

impl<'a, T: Serialize + DeserializeOwned + Send + Sync> From<&'a mut T> for ValueRef<'a> {
    fn from(value: &'a mut T) -> Self {
        Self(Access::Mutable(value))
    }
}

impl std::fmt::Debug for ValueRef<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ValueRef").finish_non_exhaustive()
    }
}
