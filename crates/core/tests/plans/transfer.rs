use std::collections::BTreeSet;

use shardkeep_core::{Place, TransferPlan};
use shardkeep_layout::Region;

use crate::{catalog_of, rows, tensor};

#[test]
fn each_wanted_row_comes_once_from_the_rank_that_holds_it() {
    // By the ceiling rule, 10 rows on 4 ranks are 3, 3, 3 and 1.
    let catalog = catalog_of(4, |_| vec![tensor("weight", &[10, 6], rows(4))]);
    for (start, end) in (0..10).flat_map(|start| (start + 1..=10).map(move |end| (start, end))) {
        let wanted = Region::from_ranges([start..end, 2..5]);
        let plan = TransferPlan::new(&catalog, 0, [(0, &wanted)].into_iter());
        let mut found = Vec::new();
        for (holder, part) in &plan.parts()[0] {
            assert_eq!(part.ranges().nth(1), Some(2..5));
            found.extend(part.ranges().next().unwrap().map(|row| (row, *holder)));
        }
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter((start..end).map(|row| (row, row / 3))));
    }
}

#[test]
fn a_rank_takes_its_own_replica_and_the_others_spread_over_the_holders() {
    let leaves = |rank| Vec::from_iter((rank < 2).then(|| tensor("bias", &[4], Place::Whole)));
    let (catalog, whole) = (catalog_of(4, leaves), Region::whole([4]));
    let holder =
        |rank| TransferPlan::new(&catalog, rank, [(0, &whole)].into_iter()).parts()[0][0].0;
    assert_eq!([holder(0), holder(1)], [0, 1]);
    assert_eq!(BTreeSet::from([holder(2), holder(3)]), BTreeSet::from([0, 1]));
}
