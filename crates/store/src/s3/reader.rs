//! Reading ranges of one object.

use std::io::{Error, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use object_store::{GetOptions, ObjectStore};
use parking_lot::Mutex;

use super::client::{Failure, Result};
use super::object::{Head, Object};
use crate::{AlignedBuffer, FileReader, Stream};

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

    fn fetch(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        Download { reader: self, reply: None }.read_at(offset, bytes, 0)
    }

    /// It names the ETag, so that no reader ever mixes two versions of an object.
    async fn request(&self, range: Range<u64>) -> Result<Reply, Failure> {
        let Object { client, key } = &self.object;
        let options =
            GetOptions::new().with_range(Some(range.clone())).with_if_match(self.head.tag.clone());
        let body = client.s3.get_opts(key, options).await?.into_stream();
        Ok(Reply { range, arrived: Bytes::new(), body })
    }
}

/// Keeps a reply open between reads. If it breaks, the next begins at the read that failed.
struct Download<'a> {
    reader: &'a Reader,
    reply: Option<Reply>,
}

/// The rest of a reply.
struct Reply {
    range: Range<u64>,
    arrived: Bytes,
    body: BoxStream<'static, object_store::Result<Bytes>>,
}

impl Reply {
    /// At least one of the next bytes, and at most `most`.
    async fn next(&mut self, most: u64) -> Result<Bytes, Failure> {
        while self.arrived.is_empty() {
            self.arrived = self.body.try_next().await?.ok_or("the reply is cut short")?;
        }
        let len = most.min(self.arrived.len() as u64);
        self.range.start += len;
        Ok(self.arrived.split_to(len as usize))
    }

    async fn read_at(&mut self, offset: u64, mut bytes: &mut [u8]) -> Result<(), Failure> {
        while self.range.start < offset {
            self.next(offset - self.range.start).await?;
        }
        while !bytes.is_empty() {
            let piece = self.next(bytes.len() as u64).await?;
            bytes.split_off_mut(..piece.len()).expect("it is no longer").copy_from_slice(&piece);
        }
        if self.range.is_empty()
            && (!self.arrived.is_empty() || self.body.try_next().await?.is_some())
        {
            return Err("the reply is too long".into());
        }
        Ok(())
    }
}

impl Stream for Download<'_> {
    fn read_at(&mut self, offset: u64, bytes: &mut [u8], end: u64) -> Result<()> {
        let Self { reader, reply } = self;
        reader.check_within(offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let least = offset + bytes.len() as u64;
        reply.take_if(|it| offset < it.range.start || it.range.end < least);
        let start = reply.as_ref().map_or(offset, |it| it.range.start);
        let fetched = reader.object.client.call((least - start) as usize, async || {
            let mut open = match reply.take() {
                Some(open) => open,
                None => reader.request(offset..end.clamp(least, reader.head.size)).await?,
            };
            open.read_at(offset, bytes).await.map(|()| *reply = Some(open))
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

    fn stream(&self) -> Option<Box<dyn Stream + '_>> {
        Some(Box::new(Download { reader: self, reply: None }))
    }
}
