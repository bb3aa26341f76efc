//! Files for ranks that cannot see rank 0's folder: they stream their chunks to it and from it.
//!
//! Each rank still hashes, compresses and checks its own chunks, so the checksums cover the way
//! between the ranks too. Only the thread that holds the link may use it, so it carries the workers'
//! requests, whenever it waits for them or for a vote.

mod guest;
mod host;
mod message;

use std::path::Path;
use std::sync::Arc;

use shardkeep_comm::{CommError, Link};

use crate::team::Team;
use guest::Guest;
use host::Host;

/// This rank's end.
pub(crate) enum Courier {
    Host(Host),
    Guest(Guest),
}

impl Courier {
    /// Returns whether anything moved.
    pub(crate) fn pump(&mut self, link: &mut Link) -> Result<bool, CommError> {
        match self {
            Self::Host(host) => host.pump(link),
            Self::Guest(guest) => guest.pump(link),
        }
    }
}

impl Team<'_> {
    /// Routes the data files in `folder` through rank 0, if the options say that it is not shared.
    pub(crate) fn reach(&mut self, folder: &Path) {
        if !self.options.shared.through_first || self.courier.is_some() || self.size() == 1 {
            return;
        }
        let piece = self.batch_bytes();
        self.courier = Some(if self.rank() == 0 {
            let each = piece + 2 * self.files.medium(folder).part_bytes(0);
            let slots = (self.options.memory / 4 / each).clamp(1, 8);
            Courier::Host(Host::new(self.files.clone(), slots, self.options.timeout))
        } else {
            let (guest, files) = Guest::new(piece);
            self.files = Arc::new(files);
            Courier::Guest(guest)
        });
    }
}
