//! Plain values: what a state holds besides tensors.

pub(crate) mod de;
pub(crate) mod ser;

use std::fmt;

use num_bigint::BigInt;
use prost::Message;

use crate::checksum::checksum;
use crate::error::{Result, ensure, invalid};
use crate::path::printable;
use crate::proto::{self, value::Kind};

/// The deepest nesting of a value.
pub const MAX_VALUE_DEPTH: usize = 48;
/// The largest encoded value, in bytes.
pub const MAX_VALUE_BYTES: usize = 1 << 30;

/// A value of any type. Floats are kept as their bits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Value {
    None,
    Bool(bool),
    Int(BigInt),
    F32(u32),
    F64(u64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Map(Vec<(Value, Value)>),
    /// A type that only some languages have, in the form of a common one.
    Tagged(String, Box<Value>),
}

impl Value {
    /// The stored form.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = self.to_wire(0)?.encode_to_vec();
        ensure!(bytes.len() <= MAX_VALUE_BYTES, "a value exceeds 1 GiB; store it as a tensor");
        Ok(bytes)
    }

    /// Reads the stored form.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::from_wire(proto::Value::decode(bytes)?, 0)
    }

    /// A hash that ignores the order of maps, since equal hash maps iterate differently.
    pub fn digest(&self) -> u128 {
        let of = |tag: u8, bytes: &[u8]| checksum(bytes).rotate_left(tag.into()) ^ u128::from(tag);
        let in_order = |tag: u8, items: &mut dyn Iterator<Item = &Value>| {
            of(tag, &items.flat_map(|item| item.digest().to_le_bytes()).collect::<Vec<_>>())
        };
        match self {
            Self::None => of(0, &[]),
            Self::Bool(flag) => of(1, &[u8::from(*flag)]),
            Self::Int(number) => of(2, &number.to_signed_bytes_le()),
            Self::F32(bits) => of(3, &bits.to_le_bytes()),
            Self::F64(bits) => of(4, &bits.to_le_bytes()),
            Self::Text(text) => of(5, text.as_bytes()),
            Self::Bytes(bytes) => of(6, bytes),
            Self::List(items) => in_order(7, &mut items.iter()),
            Self::Tuple(items) => in_order(8, &mut items.iter()),
            Self::Map(entries) => {
                let digests = entries.iter().map(|(k, v)| in_order(9, &mut [k, v].into_iter()));
                of(10, &digests.fold(0, u128::wrapping_add).to_le_bytes())
            }
            Self::Tagged(tag, value) => {
                of(11, &[&value.digest().to_le_bytes(), tag.as_bytes()].concat())
            }
        }
    }

    /// The value without its tags.
    fn untagged(&self) -> &Self {
        if let Self::Tagged(_, value) = self { value.untagged() } else { self }
    }

    /// The number, if this is an integer that fits.
    pub fn as_u64(&self) -> Option<u64> {
        match self.untagged() {
            Self::Int(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// `Some(x)` is stored as `x`, as Python would have it. Where `x` could be taken for `None`,
    /// it is wrapped in a tuple of one, and these are the values that need it.
    fn resembles_none(&self) -> bool {
        match self {
            Self::Tuple(items) => matches!(&items[..], [only] if only.resembles_none()),
            other => *other == Self::None,
        }
    }

    /// The map whose keys and values are `items` in turn.
    fn map_of(items: Vec<Value>) -> Self {
        let mut items = items.into_iter();
        Self::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
    }

    fn to_wire(&self, depth: usize) -> Result<proto::Value> {
        check_depth(depth)?;
        let nested = |items: &mut dyn Iterator<Item = &Value>| {
            let items = items.map(|item| item.to_wire(depth + 1)).collect::<Result<_>>();
            items.map(|items| proto::Values { items })
        };
        let kind = match self {
            Self::None => Kind::None(true),
            Self::Bool(flag) => Kind::Boolean(*flag),
            Self::Int(number) => Kind::Integer(number.to_signed_bytes_le()),
            Self::F32(bits) => Kind::Float32(*bits),
            Self::F64(bits) => Kind::Float64(*bits),
            Self::Text(text) => Kind::Text(text.clone()),
            Self::Bytes(bytes) => Kind::Data(bytes.clone()),
            Self::List(items) => Kind::List(nested(&mut items.iter())?),
            Self::Tuple(items) => Kind::Tuple(nested(&mut items.iter())?),
            Self::Map(entries) => Kind::Map(nested(&mut entries.iter().flat_map(|(k, v)| [k, v]))?),
            Self::Tagged(tag, value) => Kind::Tagged(Box::new(proto::Tagged {
                tag: tag.clone(),
                value: Some(value.to_wire(depth + 1)?.into()),
            })),
        };
        Ok(proto::Value { kind: Some(kind) })
    }

    fn from_wire(value: proto::Value, depth: usize) -> Result<Self> {
        check_depth(depth)?;
        let nested = |values: proto::Values| -> Result<Vec<Value>> {
            values.items.into_iter().map(|item| Self::from_wire(item, depth + 1)).collect()
        };
        Ok(match value.kind.ok_or_else(|| invalid("a value has no known type"))? {
            Kind::None(_) => Self::None,
            Kind::Boolean(flag) => Self::Bool(flag),
            Kind::Integer(bytes) => Self::Int(BigInt::from_signed_bytes_le(&bytes)),
            Kind::Float32(bits) => Self::F32(bits),
            Kind::Float64(bits) => Self::F64(bits),
            Kind::Text(text) => Self::Text(text),
            Kind::Data(bytes) => Self::Bytes(bytes),
            Kind::List(items) => Self::List(nested(items)?),
            Kind::Tuple(items) => Self::Tuple(nested(items)?),
            Kind::Map(items) => {
                ensure!(items.items.len() % 2 == 0, "a map has a key with no value");
                Self::map_of(nested(items)?)
            }
            Kind::Tagged(tagged) => {
                let value = tagged.value.ok_or_else(|| invalid("a tag has no value"))?;
                Self::Tagged(tagged.tag, Self::from_wire(*value, depth + 1)?.into())
            }
        })
    }
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_VALUE_DEPTH, "a value is nested more than {MAX_VALUE_DEPTH} deep");
    Ok(())
}

/// A short form for messages: long values are cut off, and control characters escaped.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6;
        let mut list = |open: char, close: char, items: &mut dyn Iterator<Item = String>| {
            let shown = items.take(SHOWN).collect::<Vec<_>>().join(", ");
            write!(f, "{open}{shown}{}{close}", if items.next().is_some() { ", ..." } else { "" })
        };
        match self {
            Self::List(items) => list('[', ']', &mut items.iter().map(Self::to_string)),
            Self::Tuple(items) => list('(', ')', &mut items.iter().map(Self::to_string)),
            Self::Map(entries) => {
                list('{', '}', &mut entries.iter().map(|(key, value)| format!("{key}: {value}")))
            }
            Self::Tagged(tag, value) => write!(f, "{}({value})", printable(tag)),
            Self::None => f.write_str("none"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(number) if number.bits() > 256 => write!(f, "<{} bits>", number.bits()),
            Self::Int(number) => write!(f, "{number}"),
            Self::F32(bits) => write!(f, "{:?}", f32::from_bits(*bits)),
            Self::F64(bits) => write!(f, "{:?}", f64::from_bits(*bits)),
            Self::Text(text) => match text.char_indices().nth(60) {
                Some((end, _)) => write!(f, "{:?}...", &text[..end]),
                None => write!(f, "{text:?}"),
            },
            Self::Bytes(bytes) => write!(f, "<{} bytes>", bytes.len()),
        }
    }
}
