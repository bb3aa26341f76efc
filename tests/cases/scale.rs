//! What must not grow with the ranks: the manifest, the files that a rank opens, and reads of replicas.

use shardkeep::{Options, State};
use shardkeep_tests::giant::{Imaginary, Job, Sharding, holders};
use shardkeep_tests::{everywhere, numbered, on_ranks, scratch};

use crate::save_numbered;

#[test]
fn of_a_simulated_giant_the_manifest_is_small_and_a_rank_opens_only_what_it_needs() {
    let (saver, loader) = (Job::new(4096, Sharding::Rules), Job::new(6144, Sharding::Rules));
    let catalog = saver.agree().plan_on(0).unwrap().catalog;
    assert_eq!(catalog.raw_bytes() / 12 / 1_000_000_000, 405);
    let (checkpoint, _) = Imaginary::save(catalog);
    assert!(checkpoint.manifest.len() < 2 << 20, "{} bytes", checkpoint.manifest.len());
    for rank in [0, 3001] {
        let (opened, needed) = (checkpoint.load(&loader, rank).0, holders(&saver, &loader, rank));
        assert!(
            opened.is_subset(&needed) && (1..20).contains(&opened.len()),
            "{opened:?} {needed:?}"
        );
    }
}

#[test]
fn no_rank_gets_a_schema_for_each_rank() {
    for sharding in [Sharding::Boxes, Sharding::Fsdp1] {
        let [few, many] = [512, 1024].map(|size| {
            let job = Job::new(size, sharding);
            let (agreement, last) = (job.agree(), size - 1);
            let [first, other] = [0, last].map(|rank| agreement.plan_on(rank).unwrap().catalog);
            assert!(first == other && first.raw_bytes() / 12 / 1_000_000_000 == 405);
            agreement.traffic[last].bytes
        });
        // One schema has about 20,000 bytes.
        assert!(many - few < 512 * 200, "{sharding:?}: {few} and {many} bytes");
    }
}

#[test]
fn a_load_decodes_little_more_than_it_needs() {
    let (folder, shape) = (scratch(), [9000, 768]);
    let saved = save_numbered(&Options::new(), 2, &shape, folder.path());
    for (size, dim) in [(3, 0), (2, 1)] {
        let reports = on_ranks(size, |comm| {
            let layout = everywhere(comm).split("dp", dim);
            let mut weight = numbered(&layout, &shape, comm.rank());
            shardkeep::load(
                comm,
                State::new().tensor("weight", &mut weight, shape, layout),
                folder.path(),
            )
        });
        assert!((saved.raw_bytes..saved.raw_bytes * 11 / 10).contains(&reports[0].decoded_bytes));
    }
}
