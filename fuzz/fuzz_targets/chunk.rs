//! The codec: any bytes must return, and a change to the stored ones must be noticed.

#![no_main]

use shardkeep_format::{DType, Decoder, Encoder};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[dtype, low, high, flip, padding], pattern)) = input.split_first_chunk() else {
        return;
    };
    let dtype = DType::ALL[usize::from(dtype) % DType::ALL.len()];
    let raw = pattern.repeat(16);
    let (mut stored, mut decoder) = (raw.clone(), Decoder::default());
    let (len, mut encoding) = Encoder::default().compress(dtype, &mut stored);
    stored.truncate(len);
    stored.resize(len + usize::from(padding), 0);
    encoding.padding = padding.into();
    assert!(decoder.decode(dtype, &stored, &encoding, raw.len()).unwrap() == raw);

    let at = usize::from(u16::from_le_bytes([low, high]));
    for other in DType::ALL.iter().step_by(4) {
        let _ = decoder.decode(*other, &stored, &encoding, at * other.size());
    }
    if let Some(byte) = stored.get_mut(at).filter(|_| flip != 0) {
        *byte ^= flip;
        assert!(decoder.decode(dtype, &stored, &encoding, raw.len()).is_err());
    }
});
