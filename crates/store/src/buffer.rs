//! Page-aligned memory, as direct I/O needs it.

use std::io::Result;

use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Reusable page-aligned bytes, which take memory only once they are written.
#[derive(Debug, Default)]
pub struct AlignedBuffer(Option<MmapMut>);

impl AlignedBuffer {
    /// The first `len` bytes. A buffer that has to grow loses its content, and holds zeros.
    pub fn first(&mut self, len: usize) -> Result<&mut [u8]> {
        if len > self.bytes().len() {
            self.0 = None;
            let is_huge = len >= HUGE_PAGE;
            let map =
                MmapMut::map_anon(len.next_multiple_of(if is_huge { HUGE_PAGE } else { 1 << 16 }))?;
            // Huge pages are only advice: they make page faults and pinning for I/O cheaper.
            #[cfg(target_os = "linux")]
            if is_huge {
                map.advise(memmap2::Advice::HugePage).ok();
            }
            self.0 = Some(map);
        }
        Ok(&mut self.bytes_mut()[..len])
    }

    /// All bytes: at least as many as were ever asked for.
    pub fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    /// All bytes, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}
