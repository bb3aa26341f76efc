//! What does not fit between a state and its source, over all ranks, and the words for it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use shardkeep_format::Leaf;

use crate::report::some_of;
use crate::{Error, ErrorKind, KeyPath, Result};

/// What the ranks found. Sets, so that all ranks' findings merge into one message.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// For each leaf of the source, whether any rank has a target for it.
    pub(super) used: Vec<bool>,
    /// With the rank, if other ranks have a copy.
    pub(super) missing: BTreeSet<(KeyPath, Option<usize>)>,
    pub(super) misfits: BTreeSet<String>,
    /// Per-rank leaves from another world size, with that size.
    pub(super) foreign: BTreeSet<(KeyPath, usize)>,
    /// What became of generators that other ranks saved, and their names.
    pub(super) reseeded: BTreeSet<(String, String)>,
    /// Buffers for which the first rank's copy stands in.
    pub(super) stood_in: BTreeSet<String>,
    pub(super) tie_rounds: usize,
}

impl Findings {
    pub(super) fn merge(mut self, other: Self) -> Self {
        self.used.iter_mut().zip(other.used).for_each(|(used, other)| *used |= other);
        self.missing.extend(other.missing);
        self.misfits.extend(other.misfits);
        self.foreign.extend(other.foreign);
        self.reseeded.extend(other.reseeded);
        self.stood_in.extend(other.stood_in);
        self.tie_rounds = self.tie_rounds.max(other.tie_rounds);
        self
    }

    pub(super) fn unexpected<'a>(&self, leaves: &'a [Leaf]) -> impl Iterator<Item = &'a KeyPath> {
        leaves.iter().zip(&self.used).filter(|it| !it.1).map(|it| &it.0.path)
    }

    /// Lists everything that stands in the way.
    pub(super) fn check(
        &self,
        leaves: &[Leaf],
        source: &str,
        world_size: usize,
        lenient: bool,
    ) -> Result<()> {
        let mut lines: Vec<_> =
            Some(some_of(&self.misfits, "\n  ")).into_iter().filter(|it| !it.is_empty()).collect();
        if !lenient {
            let foreign =
                self.foreign.iter().map(|(name, size)| format!("{name} (from {size} ranks)"));
            let lists = [
                ("only in the state".to_owned(), self.some_missing()),
                (format!("only in {source}"), some_of(self.unexpected(leaves), ", ")),
                (
                    format!("per-rank, so it cannot load on {world_size} ranks"),
                    some_of(foreign, ", "),
                ),
            ];
            let before = lines.len();
            lines.extend(
                lists
                    .iter()
                    .filter(|it| !it.1.is_empty())
                    .map(|(what, names)| format!("{what}: {names}")),
            );
            if lines.len() > before {
                lines.push(
                    "to skip such leaves, choose some with `only`, or turn `strict` off".into(),
                );
            }
        }
        let error = Error::new(ErrorKind::Mismatch, format!("the state does not match {source}"));
        if lines.is_empty() { Ok(()) } else { Err(lines.into_iter().fold(error, Error::and)) }
    }

    /// The names that some rank could not fill.
    pub(super) fn unfilled(&self) -> Vec<String> {
        let paths = self.missing.iter().map(|it| &it.0).chain(self.foreign.iter().map(|it| &it.0));
        Vec::from_iter(BTreeSet::from_iter(paths.map(KeyPath::name)))
    }

    fn some_missing(&self) -> String {
        let describe = |(path, rank): &(KeyPath, Option<usize>)| match rank {
            Some(rank) => format!("{path} (on rank {rank})"),
            None => path.to_string(),
        };
        some_of(self.missing.iter().map(describe), ", ")
    }

    pub(super) fn notes(&self, leaves: &[Leaf]) -> Vec<String> {
        let skipped = [
            ("not loaded, being only in the state", self.some_missing()),
            ("not in the state", some_of(self.unexpected(leaves), ", ")),
        ];
        let mut notes = Vec::from_iter(
            skipped
                .iter()
                .filter(|it| !it.1.is_empty())
                .map(|(why, names)| format!("{names}: {why}")),
        );
        let reseeded = Vec::from_iter(&self.reseeded);
        for alike in reseeded.chunk_by(|a, b| a.0 == b.0) {
            notes.push(format!("{}: {}", some_of(alike.iter().map(|it| &it.1), ", "), alike[0].0));
        }
        if !self.stood_in.is_empty() {
            let names = some_of(&self.stood_in, ", ");
            notes.push(format!("{names}: these buffers differed by rank when they were saved, and the ranks have changed, so they take the first rank's"));
        }
        if !self.foreign.is_empty() {
            let names = some_of(self.foreign.iter().map(|it| &it.0), ", ");
            notes
                .push(format!("{names}: not loaded, being per-rank state from another world size"));
        }
        notes
    }
}
