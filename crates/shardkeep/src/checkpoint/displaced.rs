//! A manifest that a pruner has renamed by mistake.
//!
//! A pruner checks a manifest and then renames it to a marker, and another job may commit that step
//! in between. The marker's name then has one save's id, and its content another's. Such a manifest
//! still counts where it lies, so nothing is lost if the pruner is killed before it puts it back.

use shardkeep_format::{Manifest, SaveId, Summary};
use shardkeep_store::if_there;

use super::folder::Folder;
use super::names::{MANIFEST, Marker};
use super::survey::Condition;
use crate::{Error, Result};

/// What the markers of a listing hold.
#[derive(Default)]
pub(super) struct Markers {
    /// The latest displaced manifest, and its marker's name.
    pub(super) displaced: Option<(Summary, String)>,
    /// A listed marker has gone, so its manifest may be back in place.
    pub(super) have_changed: bool,
}

impl Folder<'_> {
    pub(super) fn read_markers(&self, names: &[String]) -> Result<Markers> {
        let mut markers = Markers::default();
        for (name, id) in names.iter().filter_map(|it| Some((it, Marker::Dropped.id(it)?))) {
            let bytes = self.read(name)?;
            markers.have_changed |= bytes.is_none();
            if let Some(summary) = bytes.and_then(|bytes| Manifest::summarise(&bytes).ok())
                && summary.commit.id != id
                && markers.displaced.as_ref().is_none_or(|it| it.0.commit.id < summary.commit.id)
            {
                markers.displaced = Some((summary, name.clone()));
            }
        }
        Ok(markers)
    }

    /// Commits save `id` again from its `marker`, unless another save is under way here. It goes
    /// through a claim, because a rename could replace a manifest that is newer still.
    pub(super) fn put_back(&self, id: SaveId, marker: &str) -> Result<()> {
        let claim = Marker::Pending.name(id);
        if !self.create(&claim, &[])? {
            return Ok(());
        }
        let (condition, names) = self.reexamine()?;
        let is_alone = names.iter().filter_map(|name| Marker::Pending.id(name)).all(|it| it == id);
        let is_displaced = matches!(condition, Condition::Committed { displaced_to: Some(it), .. } if it == marker);
        let Some(bytes) = self.read(marker)?.filter(|_| is_alone && is_displaced) else {
            return self.remove(&claim);
        };
        let target = self.path.join(MANIFEST);
        let promoted = if_there(self.store.promote(&self.path.join(claim), &target, &bytes));
        match promoted.map_err(|error| Error::io("write", &target, error))? {
            Some(()) => self.sync().and_then(|()| self.remove(marker)),
            None => Ok(()),
        }
    }
}
