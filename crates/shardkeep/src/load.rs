//! From a checkpoint to memory.

use std::path::Path;

use crate::checkpoint::{Checkpoint, expand_home};
use crate::engine::{Reader, Source};
use crate::restore::{Origin, restore};
use crate::team::Team;
use crate::{Communicator, Options, Report, Result, State, Tree};

impl Options {
    /// [`load`](crate::load) with these settings.
    pub fn load(
        &self,
        comm: &Communicator,
        state: &mut State<'_>,
        path: impl AsRef<Path>,
    ) -> Result<Report> {
        let path = path.as_ref();
        comm.background.settle(self)?;
        let mut team = Team::open(comm, self, &format!("a load of {}", path.display()))?;
        let path = expand_home(&mut team, path)?;
        let report = load(&mut team, state, &path)?;
        team.close("loaded", report)
    }

    /// [`read`](crate::read) with these settings.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Tree> {
        let comm = Communicator::solo();
        let mut team = Team::open(&comm, self, "a read")?;
        let path = expand_home(&mut team, path.as_ref())?;
        let checkpoint = Checkpoint::open(&mut team, &path)?;
        checkpoint.notes.iter().for_each(|note| tracing::warn!(target: "shardkeep", "{note}"));
        let reader = Reader::new(&checkpoint, &team);
        let mut tree = Tree::fetch(&mut team, checkpoint.catalog(), &Origin::Files(&reader), true)?;
        tree.notes.clone_from(&checkpoint.notes);
        Ok(tree)
    }
}

/// Collective.
pub(crate) fn load(team: &mut Team<'_>, state: &mut State<'_>, path: &Path) -> Result<Report> {
    let checkpoint = Checkpoint::open(team, path)?;
    let (reader, name) = (Reader::new(&checkpoint, team), checkpoint.path().display().to_string());
    let restored = restore(team, checkpoint.catalog(), &Origin::Files(&reader), &name, state);
    let mut report = restored.map_err(|error| checkpoint.diagnose(team, error))?;
    report.notes.extend_from_slice(&checkpoint.notes);
    let (path, stored_bytes) =
        (Some(checkpoint.path().to_owned()), checkpoint.manifest.stored_bytes());
    Ok(Report { path, stored_bytes, decoded_bytes: reader.decoded_bytes(), ..report })
}
