//! The files of `torch.save`: a pickle, and beside it the storages that its tensors are views of.

mod archive;
mod builtins;
mod numpy;
mod objects;
mod tensors;
mod write;
mod zip;

use shardkeep::DType;

pub(crate) use archive::{may_start_with, read, read_pickle};
pub(crate) use write::append;

/// The dtypes that have a class of storage. Later ones use untyped storages.
const STORAGES: [(DType, &str); 15] = [
    (DType::Bool, "BoolStorage"),
    (DType::U8, "ByteStorage"),
    (DType::I8, "CharStorage"),
    (DType::I16, "ShortStorage"),
    (DType::I32, "IntStorage"),
    (DType::I64, "LongStorage"),
    (DType::F16, "HalfStorage"),
    (DType::BF16, "BFloat16Storage"),
    (DType::F32, "FloatStorage"),
    (DType::F64, "DoubleStorage"),
    (DType::Complex64, "ComplexFloatStorage"),
    (DType::Complex128, "ComplexDoubleStorage"),
    (DType::U8, "QUInt8Storage"),
    (DType::I8, "QInt8Storage"),
    (DType::I32, "QInt32Storage"),
];

pub(crate) fn dtype_named(name: &str) -> Option<DType> {
    DType::ALL.iter().copied().find(|it| it.name() == name)
}
