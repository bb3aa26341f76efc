//! From a checkpoint to memory.

use std::path::Path;

use crate::call::Call;
use crate::checkpoint::{Checkpoint, GivenPath, Location};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::io::{Reader, Source};
use crate::report::Report;
use crate::restore::{Destination, Origin, Tree, restore};
use crate::settings::Settings;
use crate::workers::{Budget, Recorder, Workers};

pub fn load(
    comm: &Communicator,
    settings: &Settings,
    mut into: Destination<'_, '_>,
    path: &Path,
) -> Result<Report> {
    comm.background.settle(settings)?;
    let mut call = Call::open(&comm.channel, settings, &format!("a load of {}", path.display()))?;
    let location = GivenPath::new(path).locate(&mut call)?;
    let report = load_from(&mut call, &mut into, &location)?;
    call.close("loaded", report)
}

/// Needs no other rank.
pub fn read(settings: &Settings, path: &Path) -> Result<Tree> {
    settings.check()?;
    let checkpoint =
        Checkpoint::open_alone(settings, &GivenPath::new(path).locate_alone(settings)?)?;
    checkpoint.notes.iter().for_each(|note| tracing::warn!(target: "shardkeep", "{note}"));
    let mut tree = Tree::select(checkpoint.catalog(), &settings.selection)?;
    let (budget, mut recorder) =
        (Budget::new(settings.memory, settings.threads, 1), Recorder::new(0));
    let workers = &mut Workers::new(budget, &mut recorder, None);
    Reader::new(&checkpoint, budget).load(workers, tree.allocate(&[])?, settings.verify)?;
    Ok(Tree { notes: checkpoint.notes, ..tree })
}

/// Collective.
pub(crate) fn load_from(
    call: &mut Call<'_>,
    into: &mut Destination<'_, '_>,
    location: &Location,
) -> Result<Report> {
    let checkpoint = Checkpoint::open(call, location)?;
    let (reader, path) = (Reader::new(&checkpoint, call.budget), checkpoint.path().to_owned());
    let (origin, name) = (Origin::Files(&reader), path.display().to_string());
    let restored = restore(call, checkpoint.catalog(), &origin, &name, into);
    let mut report = restored.map_err(|error| checkpoint.diagnose(&mut call.ranks, error))?;
    report.notes.extend_from_slice(&checkpoint.notes);
    let (stored_bytes, decoded_bytes) =
        (checkpoint.manifest.stored_bytes(), reader.decoded_bytes());
    Ok(Report { path: Some(path), stored_bytes, decoded_bytes, ..report })
}
