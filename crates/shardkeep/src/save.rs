//! From the ranks' memory to a checkpoint.

use std::path::Path;

use crate::agree::agree;
use crate::checkpoint::publish;
use crate::team::Team;
use crate::{Communicator, Options, Report, Result, State};

impl Options {
    /// [`save`](crate::save) with these settings.
    pub fn save(
        &self,
        comm: &Communicator,
        state: &State<'_>,
        path: impl AsRef<Path>,
    ) -> Result<Report> {
        let (path, local) = (path.as_ref(), state.local(comm.rank(), comm.size()));
        let mut team = Team::open(comm, self, &format!("a save to {}", path.display()))?;
        let agreed = agree(&mut team, &local)?;
        let mut report = publish(&mut team, path, &agreed.catalog, &agreed.holdings)?;
        report.notes.extend(agreed.notes);
        team.close("saved", report)
    }
}
