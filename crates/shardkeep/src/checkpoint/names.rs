//! The names of a checkpoint's files. A name that parses here is one that we wrote.

use shardkeep_format::SaveId;

/// The file whose arrival commits a checkpoint.
pub const MANIFEST: &str = "manifest.pb";

pub(crate) fn data_name(rank: usize, id: SaveId, part: usize) -> String {
    match part {
        0 => format!("rank-{rank:05}.{id}.data"),
        _ => format!("rank-{rank:05}.{id}.{part}.data"),
    }
}

pub(crate) fn data_id(name: &str) -> Option<SaveId> {
    let mut fields = name.strip_prefix("rank-")?.strip_suffix(".data")?.split('.');
    let (rank, id) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    let part = fields.next().map_or(Ok(0), str::parse).ok()?;
    (data_name(rank, id, part) == name).then_some(id)
}

/// A writer's claim on the folder, which becomes the manifest.
pub(crate) fn claim_name(id: SaveId) -> String {
    format!("manifest.{id}.pending")
}

pub(crate) fn claim_id(name: &str) -> Option<SaveId> {
    name.strip_prefix("manifest.")?.strip_suffix(".pending")?.parse().ok()
}

/// Whether `name` is a data file or a claim, of a save that finished or not.
pub fn is_ours(name: &str) -> bool {
    data_id(name).or(claim_id(name)).is_some()
}

/// The step of a run folder's entry.
pub(crate) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")
        .filter(|digits| digits.bytes().all(|it| it.is_ascii_digit()))?
        .parse()
        .ok()
}
