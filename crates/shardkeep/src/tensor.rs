//! A view of one whole tensor.

use std::fmt;

use shardkeep_core::{Element, Error, ErrorExt, ErrorKind, Result};
use shardkeep_format::DType;

/// A row-major tensor in a [`Tree`](crate::Tree).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tensor<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its shape.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// Its elements' little-endian bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Its elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        let error = |what: String| Error::new(ErrorKind::Mismatch, what);
        if T::DTYPE != self.dtype {
            return Err(error(format!("the tensor is {}, not {}", self.dtype, T::DTYPE)));
        }
        bytemuck::checked::try_cast_slice(self.bytes)
            .map_err(|_| error("a bool is neither 0 nor 1".into()))
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
