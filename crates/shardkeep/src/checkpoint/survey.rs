//! What a folder holds: a checkpoint, the remains of one, or a run of them.

use std::path::PathBuf;

use shardkeep_format::{Manifest, Summary};
use shardkeep_store::in_parallel;

use super::folder::Folder;
use super::names::{MANIFEST, Marker, data_id, has_unexplained_data, step_of};
use crate::{Error, ErrorKind, Result};

pub(crate) enum Condition {
    /// `is_marked` if a resume found its data damaged.
    Committed { summary: Summary, is_marked: bool },
    /// A checkpoint whose manifest is damaged or lost, or comes from a later release.
    Unreadable(Error),
    /// Its manifest is another program's.
    Foreign,
    /// No checkpoint: nothing of ours, or a save or a removal that has not finished.
    Vacant,
}

/// A run's folder that is named for a step.
pub(crate) struct Entry {
    pub(crate) step: u64,
    pub(crate) path: PathBuf,
    pub(crate) condition: Condition,
    /// Listed before the manifest was read.
    pub(crate) names: Vec<String>,
    /// It is a symbolic link, so its files may be another run's. They are read, and never changed.
    pub(crate) is_link: bool,
}

impl Folder<'_> {
    /// Its condition, and the names in it.
    pub(crate) fn examine(&self) -> Result<(Condition, Vec<String>)> {
        let has_data = |names: &[String]| names.iter().any(|name| data_id(name).is_some());
        let looks_lost = |names: &[String]| {
            has_unexplained_data(names) && !names.iter().any(|it| it == MANIFEST)
        };
        let names = self.list()?;
        let condition = match self.summary() {
            Ok(Some(summary)) => {
                let is_marked = names.contains(&Marker::Damaged.name(summary.commit.id));
                Condition::Committed { summary, is_marked }
            }
            // Listed twice, because a listing may miss both names of a file that is being renamed.
            Ok(None) if looks_lost(&names) && looks_lost(&self.list()?) => Condition::Unreadable(
                Error::damaged(self.path, format!("it has data files, but {MANIFEST} is missing")),
            ),
            Ok(None) => Condition::Vacant,
            Err(error)
                if error.kind() == ErrorKind::Corrupt
                    && !has_data(&names)
                    && !self.has_our_magic() =>
            {
                Condition::Foreign
            }
            Err(error) if error.kind() == ErrorKind::Storage => return Err(error),
            Err(error) => Condition::Unreadable(error),
        };
        Ok((condition, names))
    }

    fn has_our_magic(&self) -> bool {
        self.store.read(&self.path.join(MANIFEST), 8).is_ok_and(|start| Manifest::has_magic(&start))
    }

    /// The folder's entries as a run, by step.
    pub(crate) fn survey(&self) -> Result<Vec<Entry>> {
        let mut steps: Vec<_> = self
            .list()?
            .iter()
            .filter_map(|name| Some((step_of(name)?, self.path.join(name))))
            .collect();
        steps.sort();
        let examine = |(step, path): (u64, PathBuf)| {
            let ((mut condition, names), is_link) =
                (self.at(&path).examine()?, self.store.is_link(&path));
            if is_link && names.is_empty() {
                condition = Condition::Unreadable(Error::damaged(
                    &path,
                    "it is a link that leads to nothing",
                ));
            }
            Ok(Entry { step, path, condition, names, is_link })
        };
        in_parallel(steps, examine)
    }
}

impl Entry {
    /// Whether it is a checkpoint, whole or not.
    pub(crate) fn is_checkpoint(&self) -> bool {
        matches!(self.condition, Condition::Committed { .. } | Condition::Unreadable(_))
    }

    pub(crate) fn summary(&self) -> Option<&Summary> {
        match &self.condition {
            Condition::Committed { summary, .. } => Some(summary),
            _ => None,
        }
    }

    /// Whether it is committed, and not known to be damaged.
    pub(crate) fn is_sound(&self) -> bool {
        matches!(self.condition, Condition::Committed { is_marked: false, .. })
    }

    /// That of the job that committed it, or 0.
    pub(crate) fn generation(&self) -> u64 {
        self.summary().map_or(0, |it| it.commit.run_generation)
    }

    /// Higher for a later commit. Clocks and file times play no part.
    pub(crate) fn order(&self) -> Option<(u64, u64, u64)> {
        self.summary().map(|it| (it.commit.run_generation, it.commit.sequence, self.step))
    }
}

/// The sound entries that have a metric, best first. The newest says which way is better, and the
/// earlier of two equals wins.
pub(crate) fn ranked<'a>(
    entries: impl IntoIterator<Item = &'a Entry>,
    highest: Option<bool>,
) -> Vec<&'a Entry> {
    let scored = |entry: &'a Entry| {
        let commit = entry.summary().filter(|_| entry.is_sound())?.commit;
        Some((entry, commit.metric.filter(|metric| !metric.is_nan())?, commit.higher_is_better))
    };
    let mut scored: Vec<_> = entries.into_iter().filter_map(scored).collect();
    scored.sort_by_key(|it| it.0.order());
    let sign = if highest.or(scored.last().map(|it| it.2)) == Some(true) { -1.0 } else { 1.0 };
    scored.sort_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)));
    scored.into_iter().map(|it| it.0).collect()
}
