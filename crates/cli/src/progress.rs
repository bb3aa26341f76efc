//! The progress bar.

use indicatif::{ProgressBar, ProgressStyle};
use shardkeep_core::{Communicator, OnProgress};

/// A progress bar that is drawn only on a terminal, and only once there is progress to show.
pub(crate) struct Progress {
    bar: ProgressBar,
    ranks: u64,
}

impl Progress {
    pub(crate) fn new(comm: &Communicator) -> Self {
        let template = "{wide_bar} {percent:>3}%  {decimal_bytes_per_sec}  {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = if comm.rank() == 0 { ProgressBar::new(0) } else { ProgressBar::hidden() };
        Self { bar: bar.with_style(style), ranks: comm.size() as u64 }
    }

    /// Estimates the job's progress as rank 0's times the number of ranks.
    pub(crate) fn callback(&self) -> OnProgress {
        let (bar, ranks) = (self.bar.clone(), self.ranks);
        Box::new(move |done, total| {
            bar.set_length(total.max(done).saturating_mul(ranks));
            bar.set_position(done.saturating_mul(ranks));
        })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
