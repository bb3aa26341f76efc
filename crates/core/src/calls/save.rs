//! From the ranks' memory to a checkpoint.

use std::path::Path;

use crate::agree::agree;
use crate::background::PendingSave;
use crate::call::Call;
use crate::checkpoint::{CommitOrder, GivenPath, Location, publish};
use crate::communicator::Communicator;
use crate::error::{Result, ensure, shown};
use crate::plan::Selection;
use crate::report::Report;
use crate::settings::Settings;
use crate::state::{Contents, StateOrError, contents_of};

pub fn save(
    comm: &Communicator,
    settings: &Settings,
    state: StateOrError<'_, '_>,
    path: &Path,
) -> Result<Report> {
    let contents = contents_of(state, comm.rank(), comm.size(), settings.timeout);
    comm.background.settle(settings)?;
    let mut call = Call::open(&comm.channel, settings, &save_call_name(path))?;
    let location = GivenPath::new(path).locate(&mut call)?;
    let report = save_to(&mut call, &contents, &location, CommitOrder::Latest)?;
    call.close("saved", report)
}

pub fn async_save(
    comm: &Communicator,
    settings: &Settings,
    state: StateOrError<'_, '_>,
    path: &Path,
) -> Result<PendingSave> {
    let settings = &settings.for_background(path, comm.rank());
    let (name, path) = (save_call_name(path), GivenPath::new(path).absolute());
    let job = move |call: &mut Call<'_>, contents: &Result<Contents<'_>>| {
        let location = path.locate(call)?;
        save_to(call, contents, &location, CommitOrder::Latest)
    };
    comm.background.start(settings, state, name, false, job)
}

pub(crate) fn save_call_name(path: &Path) -> String {
    format!("a save to {}", shown(path))
}

/// Collective.
pub(crate) fn save_to(
    call: &mut Call<'_>,
    contents: &Result<Contents<'_>>,
    location: &Location,
    order: CommitOrder,
) -> Result<Report> {
    ensure!(
        call.settings.selection == Selection::default(),
        "`only`, `subtree` and `rename` choose what to load; a save writes all of its state"
    );
    let (catalog, holdings) = agree(call, contents)?;
    publish(call, location, &catalog, &holdings, order)
}
