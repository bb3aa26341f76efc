//! A pickle, as the state in a file of `torch.save` and as DCP's metadata. What opens must import.

#![no_main]

/// The format before zip has no CRCs. It starts with a magic number, a version and the system.
const START: &[u8] =
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let old = [START, input].concat();
    shardkeep_fuzz::assert_imports_or_is_refused(&[
        ("a.pt", &old),
        ("b.pt", input),
        (".metadata", input),
    ]);
});
