//! From the ranks' memory to a checkpoint.

use std::path::Path;

use crate::agree::agree;
use crate::checkpoint::{GivenPath, Lineage, expand_home, publish};
use crate::error::{ensure, shown};
use crate::options::Choice;
use crate::state::Local;
use crate::team::Team;
use crate::{Communicator, Options, PendingSave, Report, Result, State};

impl Options {
    /// [`save`](crate::save) with these settings.
    pub fn save(
        &self,
        comm: &Communicator,
        state: &State<'_>,
        path: impl AsRef<Path>,
    ) -> Result<Report> {
        let (path, local) = (path.as_ref(), state.local(comm.rank(), comm.size(), self.timeout));
        comm.background.settle(self)?;
        let mut team = Team::open(comm, self, &describe(path))?;
        let path = expand_home(&mut team, path)?;
        let report = save(&mut team, &local, &path, Lineage::Latest)?;
        team.close("saved", report)
    }

    /// [`async_save`](crate::async_save) with these settings.
    pub fn async_save(
        &self,
        comm: &Communicator,
        state: &State<'_>,
        path: impl AsRef<Path>,
    ) -> Result<PendingSave> {
        let (call, path) = (describe(path.as_ref()), GivenPath::new(path.as_ref()).map(anchored));
        comm.background.start(
            self,
            state,
            call,
            false,
            move |team: &mut Team<'_>, local: &Result<Local<'_>>| {
                let path = path.resolve(team)?;
                save(team, local, &path, Lineage::Latest)
            },
        )
    }
}

pub(crate) fn describe(path: &Path) -> String {
    format!("a save to {}", shown(path))
}

/// The path from the root, for use after the program may have changed its working folder.
pub(crate) fn anchored(path: &Path) -> std::path::PathBuf {
    match shardkeep_store::is_url(path) {
        true => path.to_owned(),
        false => std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
    }
}

/// Collective.
pub(crate) fn save(
    team: &mut Team<'_>,
    local: &Result<Local<'_>>,
    path: &Path,
    lineage: Lineage,
) -> Result<Report> {
    ensure!(
        team.options.shared.choice == Choice::default(),
        "`only`, `subtree` and `rename` choose what to load; a save writes all of its state"
    );
    let mut agreed = agree(team, local)?;
    agreed.catalog.metadata.extend(team.options.metadata.iter().cloned());
    let mut report = publish(team, path, &agreed.catalog, &agreed.holdings, lineage)?;
    report.notes.extend(agreed.notes);
    Ok(report)
}
