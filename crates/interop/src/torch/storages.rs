//! torch's storages, and its names for their dtypes.

use std::collections::HashMap;

use shardkeep_format::DType;

use crate::foreign::ByteRange;

/// The bytes of each storage, by its key.
pub(super) type Storages = HashMap<String, ByteRange>;

/// The dtypes that have a storage class. Newer dtypes use untyped storages.
pub(super) const STORAGES: [(DType, &str); 15] = [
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
