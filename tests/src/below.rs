//! What tests need from below the stable API: their own stores, and the command's prune.

use std::path::Path;
use std::sync::Arc;

use shardkeep::{Options, Result, Retention};
use shardkeep_core::{Budget, Location, Pruned, Pruner, Recorder, Settings, Workers};
use shardkeep_store::{Store, Stores};

pub fn options_on(store: Arc<dyn Store>) -> Options {
    Settings { stores: Stores::only(store), ..Settings::default() }.into()
}

/// The store that these options use for `path`.
pub fn store_of(options: &Options, path: impl AsRef<Path>) -> Arc<dyn Store> {
    shardkeep_core::Location::new(&options.clone().into(), path.as_ref()).unwrap().store
}

pub fn prune(options: &Options, run: impl AsRef<Path>, retention: &Retention) -> Result<Pruned> {
    let settings = &Settings::from(options.clone());
    let (run, mut recorder) = (&Location::new(settings, run.as_ref())?, Recorder::new(0));
    let workers = &mut Workers::new(Budget::new(settings.memory, None, 1), &mut recorder, None);
    Pruner { settings, run, retention }.prune(workers, false)
}
