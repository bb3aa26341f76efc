//! Reading ranges of one object.

use std::io::{Error, ErrorKind, Result};

use futures_util::TryStreamExt;
use object_store::{GetOptions, ObjectStore};
use parking_lot::Mutex;

use super::object::{Head, Object};
use crate::{AlignedBuffer, FileReader};

/// Parsers of other tools' files make many short reads, so those fetch this much around them.
const NEARBY_BYTES: usize = 128 << 10;

pub(super) struct Reader {
    object: Object,
    head: Head,
    /// What the latest short read fetched, and its offset.
    nearby: Mutex<(u64, Vec<u8>)>,
}

impl Reader {
    pub(super) fn open(object: Object) -> Result<Self> {
        Ok(Self { head: object.head()?, object, nearby: Mutex::default() })
    }

    fn check_within(&self, offset: u64, len: usize) -> Result<()> {
        let is_within = offset.checked_add(len as u64).is_some_and(|end| end <= self.head.size);
        if is_within { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    /// One request. It names the ETag, so that no reader ever mixes two versions of an object.
    fn fetch(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check_within(offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let Object { client, key } = &self.object;
        let range = offset..offset + bytes.len() as u64;
        let options =
            GetOptions::new().with_range(Some(range)).with_if_match(self.head.tag.clone());
        let fetched = client.call(bytes.len(), async || {
            let mut stream = client.s3.get_opts(key, options.clone()).await?.into_stream();
            let mut rest = &mut *bytes;
            while let Some(piece) = stream.try_next().await? {
                rest.split_off_mut(..piece.len())
                    .ok_or("the reply is too long")?
                    .copy_from_slice(&piece);
            }
            if rest.is_empty() { Ok(()) } else { Err("the reply is cut short".into()) }
        });
        fetched.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::other("it was replaced while it was being read"),
            _ => error,
        })
    }
}

impl FileReader for Reader {
    fn size(&self) -> u64 {
        self.head.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() > NEARBY_BYTES / 2 || bytes.is_empty() {
            return self.fetch(offset, bytes);
        }
        self.check_within(offset, bytes.len())?;
        let mut copy_from = |(start, nearby): &(u64, Vec<u8>)| {
            let skipped = usize::try_from(offset.checked_sub(*start)?).ok()?;
            nearby.get(skipped..skipped + bytes.len()).map(|found| bytes.copy_from_slice(found))
        };
        if copy_from(&self.nearby.lock()).is_none() {
            // A zip archive is read from its end, so some of it lies before the offset.
            let start = offset.saturating_sub(NEARBY_BYTES as u64 / 4);
            let mut nearby =
                (start, vec![0; (self.head.size - start).min(NEARBY_BYTES as u64) as usize]);
            self.fetch(start, &mut nearby.1)?;
            copy_from(&nearby).expect("it was fetched around them");
            *self.nearby.lock() = nearby;
        }
        Ok(())
    }

    fn is_cached(&self, _: u64, _: usize) -> bool {
        false
    }

    fn read_span<'a>(
        &self,
        offset: u64,
        len: usize,
        buffer: &'a mut AlignedBuffer,
    ) -> Result<&'a [u8]> {
        let bytes = buffer.first(len)?;
        self.fetch(offset, bytes).map(|()| &*bytes)
    }
}
