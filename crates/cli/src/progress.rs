//! The progress bar.

use indicatif::{ProgressBar, ProgressStyle};
use shardkeep::{Communicator, Options};

/// It draws only on a terminal, and only once there is progress to show.
pub(crate) struct Progress {
    bar: ProgressBar,
    ranks: u64,
}

impl Progress {
    pub(crate) fn new(comm: &Communicator) -> Self {
        let style = ProgressStyle::with_template(
            "{wide_bar} {percent:>3}%  {decimal_bytes_per_sec}  {eta} left",
        );
        let bar = if comm.rank() == 0 { ProgressBar::new(0) } else { ProgressBar::hidden() };
        Self {
            bar: bar.with_style(style.expect("the template is valid")),
            ranks: comm.size() as u64,
        }
    }

    /// Rank 0's share stands for every rank's.
    pub(crate) fn watch(&self, options: Options) -> Options {
        let (bar, ranks) = (self.bar.clone(), self.ranks);
        options.with_progress(move |done, total| {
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
