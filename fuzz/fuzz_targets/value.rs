//! An encoded value, and reading it as Rust types.

#![no_main]

use std::collections::BTreeMap;

use shardkeep_format::{Value, from_value};

type Mixed = (Option<Option<u8>>, Result<f32, char>, BTreeMap<i128, Vec<()>>);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(value) = Value::decode(bytes) else { return };
    assert_eq!(Value::decode(&value.encode().unwrap()).unwrap().digest(), value.digest());
    assert!(!value.to_string().contains(char::is_control));
    let _ = (from_value::<serde_json::Value>(&value), from_value::<Mixed>(&value));
});
