//! Non-temporal stores and prefetching, for memory that is far larger than the CPU's caches.

/// Shorter copies would spend much of their time on their unaligned ends.
pub(super) const LEAST_BYTES: usize = 512;

/// As `copy_nonoverlapping`, for at least `LEAST_BYTES`, without fetching the target into the cache
/// first. Call [`fence`] before the bytes are used.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};

    const LINE: usize = 64;
    let head = to.addr().wrapping_neg() % LINE;
    let end = len - (len - head) % LINE;
    // SAFETY: all three parts lie within the run, and the middle one is aligned in the target.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for line in (head..end).step_by(LINE) {
            let parts =
                [0, 16, 32, 48].map(|at| (line + at, _mm_loadu_si128(from.add(line + at).cast())));
            parts.into_iter().for_each(|(at, part)| _mm_stream_si128(to.add(at).cast(), part));
        }
        from.add(end).copy_to_nonoverlapping(to.add(end), len - end);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) use std::ptr::copy_nonoverlapping as copy;

/// Orders this thread's copies before its later stores.
pub(super) fn fence() {
    // SAFETY: every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Prefetches bytes. The address need not be valid.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..len).step_by(64) {
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
                start.wrapping_add(at).cast(),
            )
        };
    }
}
