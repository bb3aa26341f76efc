//! A safetensors header, or an index, and the data after a zero byte. What opens must import.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let (header, data) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let file = [&header.len().to_le_bytes(), header, data].concat();
    shardkeep_fuzz::assert_imports_or_is_refused(&[
        ("a.safetensors", &file),
        ("a.safetensors.index.json", header),
    ]);
});
