//! The manifest and its envelope.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::wire::{self, proto};
use crate::{
    Array, Catalog, ChunkKey, FormatError, MAX_INDEX_BYTES, MAX_MANIFEST_BYTES, Result, VERSION,
    checksum, ensure, invalid, printable,
};

const MAGIC: &[u8; 8] = b"SHRDKEEP";
const HEADER_BYTES: usize = 20;
const CHECKSUM_BYTES: usize = 16;

/// Everything about a checkpoint but its chunks.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub struct Manifest {
    pub commit: Commit,
    pub catalog: Catalog,
    pub files: Vec<DataFile>,
}

/// Tells one save into a folder from another. A later claim on the folder has a higher id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SaveId {
    /// Rises with each writer that claims the folder.
    pub generation: u64,
    /// Random. It orders writers that claimed the same generation.
    pub nonce: u32,
}

/// Who committed a checkpoint, and when.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// The id in the names of the data files.
    pub id: SaveId,
    /// Milliseconds since 1970.
    pub time_ms: u64,
    /// The generation of the job that owned the run folder, or 0.
    pub run_generation: u64,
    /// The number of this save within that job.
    pub sequence: u64,
    /// What ranks the checkpoint among the run's best.
    pub metric: Option<f64>,
    /// Which way.
    pub higher_is_better: bool,
}

/// What a listing needs of a manifest.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub struct Summary {
    pub commit: Commit,
    pub world_size: usize,
    pub stored_bytes: u64,
}

/// A data file, as the manifest describes it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataFile {
    /// A plain name in the checkpoint's folder.
    pub name: String,
    /// The rank whose chunks it holds.
    pub rank: usize,
    /// Its size in bytes.
    pub size: u64,
    /// The length of the index at its end.
    pub index_len: usize,
    /// The checksum of that index, which identifies the file.
    pub index_checksum: u128,
    /// The lowest key among its chunks.
    pub first: ChunkKey,
    /// The highest.
    pub last: ChunkKey,
}

impl Manifest {
    /// Whether `bytes` start as a manifest of any version does.
    pub fn has_magic(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    /// The content of `manifest.pb`.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = wire::encode(self)?.encode_to_vec();
        let len = (body.len() as u64).to_le_bytes();
        let mut bytes = [MAGIC, &VERSION.to_le_bytes()[..], &len, &body].concat();
        bytes.extend(checksum(&bytes).to_le_bytes());
        ensure!(bytes.len() <= MAX_MANIFEST_BYTES, "the manifest would exceed 1 GiB");
        Ok(bytes)
    }

    /// Decodes and checks the content of `manifest.pb`.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let message = proto::Manifest::decode(open_envelope(bytes)?)?;
        check_features(&message.features)?;
        let manifest = wire::decode(message)?;
        manifest.catalog.check()?;
        manifest.check_files()?;
        Ok(manifest)
    }

    /// Checks the envelope of `manifest.pb`, and decodes only a summary.
    pub fn summarise(bytes: &[u8]) -> Result<Summary> {
        /// Some fields of `proto::Manifest`.
        #[derive(Message)]
        struct Head {
            #[prost(string, repeated, tag = "1")]
            features: Vec<String>,
            #[prost(message, optional, tag = "2")]
            commit: Option<proto::Commit>,
            #[prost(uint32, tag = "3")]
            world_size: u32,
            #[prost(message, repeated, tag = "10")]
            files: Vec<proto::DataFile>,
        }
        let head = Head::decode(open_envelope(bytes)?)?;
        check_features(&head.features)?;
        let stored_bytes = head.files.iter().fold(0u64, |sum, file| sum.saturating_add(file.size));
        Ok(Summary {
            commit: wire::decode_commit(head.commit)?,
            world_size: head.world_size as usize,
            stored_bytes,
        })
    }

    /// The commit at the start of `manifest.pb`, unchecked.
    pub fn peek_commit(start: &[u8]) -> Option<Commit> {
        const COMMIT_TAG: u8 = 2 << 3 | 2;
        let field = start.get(HEADER_BYTES..)?.strip_prefix(&[COMMIT_TAG])?;
        wire::decode_commit(proto::Commit::decode_length_delimited(field).ok()).ok()
    }

    /// Checks that the indexes have room for the arrays' chunks. Work on a checkpoint that passes is
    /// bounded by the size of its files, whatever shapes it claims.
    pub fn check_room(&self) -> Result<()> {
        const LEAST_ENTRY_BYTES: usize = 20;
        let chunks = |array: &Array| {
            array.shape.iter().zip(&array.tile).map(|(len, tile)| len.div_ceil(*tile)).product()
        };
        let chunks = self.catalog.arrays.iter().map(chunks).fold(0, usize::saturating_add);
        let room = self
            .files
            .iter()
            .map(|file| file.index_len / LEAST_ENTRY_BYTES)
            .fold(0, usize::saturating_add);
        ensure!(chunks <= room, "its arrays need {chunks} chunks, more than its files can have");
        Ok(())
    }

    /// The size of all data files.
    pub fn stored_bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
    }

    fn check_files(&self) -> Result<()> {
        let mut names = HashSet::new();
        for file in &self.files {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            ensure!(
                file.name.chars().all(is_plain) && file.name.starts_with(|c| c != '.'),
                "{:?} is not a plain file name",
                file.name
            );
            ensure!(names.insert(&file.name), "{} is listed twice", file.name);
            ensure!(file.rank < self.catalog.world_size, "{} belongs to no rank", file.name);
            ensure!(
                file.index_len <= MAX_INDEX_BYTES && file.index_len as u64 <= file.size,
                "the index of {} is too long",
                file.name
            );
        }
        Ok(())
    }
}

fn check_features(features: &[String]) -> Result<()> {
    let lacking = |feature: &String| {
        format!(
            "it needs the feature \"{}\", which this release lacks; upgrade shardkeep",
            printable(feature)
        )
    };
    features.first().map_or(Ok(()), |feature| Err(FormatError::Unsupported(lacking(feature))))
}

fn open_envelope(bytes: &[u8]) -> Result<&[u8]> {
    ensure!(
        bytes.len() >= HEADER_BYTES + CHECKSUM_BYTES,
        "it is cut short at {} bytes",
        bytes.len()
    );
    ensure!(Manifest::has_magic(bytes), "it does not start as a shardkeep manifest does");
    let (covered, stored_checksum) = bytes.split_at(bytes.len() - CHECKSUM_BYTES);
    let (header, body) = covered.split_at(HEADER_BYTES);
    let version: u32 = bytemuck::pod_read_unaligned(&header[8..12]);
    let len: u64 = bytemuck::pod_read_unaligned(&header[12..]);
    let versions = format!("format version {version}, and this release reads version {VERSION}");
    // A flipped bit in the version is damage, so the version is believed only after the checksum.
    let aside = if version == VERSION { String::new() } else { format!("; it claims {versions}") };
    ensure!(len == body.len() as u64, "its body has {} bytes, not {len}{aside}", body.len());
    ensure!(checksum(covered).to_le_bytes() == stored_checksum, "checksum mismatch{aside}");
    if version != VERSION {
        return Err(FormatError::Unsupported(format!("it has {versions}; upgrade shardkeep")));
    }
    Ok(body)
}

impl fmt::Display for SaveId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:08x}", self.generation, self.nonce)
    }
}

/// Accepts only what `Display` writes, since a file with an id in its name counts as ours.
impl FromStr for SaveId {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(generation, nonce): (&str, &str)| {
            let nonce = u32::from_str_radix(nonce, 16).ok()?;
            Some(Self { generation: generation.parse().ok()?, nonce })
        };
        let id = text.split_once('-').and_then(parse).filter(|id| id.to_string() == text);
        id.ok_or_else(|| invalid("not a save id"))
    }
}
