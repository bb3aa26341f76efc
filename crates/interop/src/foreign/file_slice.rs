//! A part of a file, with `Read` and `Seek` as if it were a file of its own.

use std::io::{self, Read, Seek, SeekFrom};

use shardkeep_store::FileReader;

pub(crate) struct FileSlice<'a> {
    file: &'a dyn FileReader,
    start: u64,
    len: u64,
    position: u64,
}

impl<'a> FileSlice<'a> {
    pub(crate) fn new(file: &'a dyn FileReader, start: u64, len: u64) -> Self {
        Self { file, start, len, position: 0 }
    }
}

impl Read for FileSlice<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(bytes.len() as u64);
        if count > 0 {
            self.file.read_at(self.start + self.position, &mut bytes[..count as usize])?;
        }
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for FileSlice<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.len.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidData)?;
        Ok(self.position)
    }
}
