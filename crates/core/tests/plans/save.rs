use shardkeep_core::{Form, HeldArray, LeafSchema, Place, files_of};
use shardkeep_format::{Content, Reason, Value};
use shardkeep_layout::Region;

use crate::{catalog_of, rows, save_plan, tensor};

#[test]
fn every_rank_derives_the_same_catalog_and_knows_its_own_leaves() {
    // Each stage of a pipeline has a layer of its own, and all have the embedding.
    let leaves = |rank| {
        let layer = tensor(&format!("layer{rank}"), &[4], Place::Whole);
        vec![layer, tensor("embedding", &[9, 2], rows(3))]
    };
    let expected = catalog_of(3, leaves);
    let names = Vec::from_iter(expected.leaves.iter().map(|leaf| leaf.path.name()));
    assert_eq!(names, ["layer0", "embedding", "layer1", "layer2"]);
    for (rank, layer) in [(0, 0), (1, 2), (2, 3)] {
        let plan = save_plan(rank, 3, leaves).unwrap();
        let (catalog, mut held) = plan.catalog(&[false; 4], Vec::new()).unwrap();
        assert_eq!(catalog, expected);
        held.sort_by_key(|it| it.leaf);
        let own = |array, leaf| HeldArray { array, leaf, row: None };
        assert_eq!(held, [own(layer, 0), own(1, 1)]);
    }
}

#[test]
fn the_ranks_files_hold_each_element_once() {
    let catalog = catalog_of(5, |_| {
        vec![tensor("split", &[7, 3], rows(5)), tensor("replica", &[700, 1000], Place::Whole)]
    });
    let mut counts = [vec![0; 7 * 3], vec![0; 700 * 1000]];
    for rank in 0..5 {
        let tiles = Vec::from_iter(files_of(&catalog, rank, 5).flat_map(|file| file.into_tiles()));
        assert!(tiles.iter().any(|tile| tile.0 == 1), "rank {rank} writes none of the replica");
        for (array, tile) in tiles {
            let [rows, columns] = &Vec::from_iter(tile.ranges())[..] else { unreachable!() };
            let width = catalog.arrays[array].shape[1];
            for row in rows.clone() {
                columns.clone().for_each(|column| counts[array][row * width + column] += 1);
            }
        }
    }
    assert!(counts.iter().flatten().all(|&count| count == 1));
}

#[test]
fn one_plan_serves_calls_whose_replicas_agree_and_differ() {
    let plan = save_plan(1, 2, |_| vec![tensor("bias", &[4], Place::Whole)]).unwrap();
    let (equal, _) = plan.catalog(&[false], Vec::new()).unwrap();
    assert_eq!(equal.leaves[0].content, Content::Tensor(0));
    assert_eq!(plan.divergence_note(&[false]), None);

    let (differing, held) = plan.catalog(&[true], Vec::new()).unwrap();
    let Content::PerRank(copies) = &differing.leaves[0].content else { panic!("{differing:?}") };
    assert_eq!((copies.reason, copies.ranks()), (Reason::Diverged, vec![0, 1]));
    assert_eq!(held[0].row, Some((Region::whole([4]), Region::new([1, 0], [1, 4]))));
    assert!(plan.divergence_note(&[true]).unwrap().contains("copies of bias differ"));
}

#[test]
fn one_plan_serves_calls_with_different_values() {
    let form = Form::Value { is_per_rank: false };
    let leaves = |_| vec![LeafSchema { form: form.clone(), ..tensor("step", &[], Place::Whole) }];
    let plans = [0, 1].map(|rank| save_plan(rank, 2, leaves).unwrap());
    for step in [100u64, 200] {
        let value = Value::Int(step.into());
        let encoded = (value.encode().unwrap().into(), value.digest());
        let [first, second] = [0, 1].map(|rank| {
            plans[rank].announce((rank, &plans[rank].own), |_| Some(&encoded), &[false])
        });
        assert_eq!((first.len(), second.len()), (1, 0));
        assert_eq!(plans[1].catalog(&[false], first).unwrap().0.step, Some(step));
    }
}

#[test]
fn tied_leaves_share_one_array() {
    let mut head = tensor("head", &[4, 2], rows(2));
    head.hints.tie = Some("embedding".into());
    let catalog = catalog_of(2, |_| vec![tensor("embedding", &[4, 2], rows(2)), head.clone()]);
    assert_eq!(catalog.arrays.len(), 1);
    assert_eq!(catalog.leaves[0].content, catalog.leaves[1].content);
}

#[test]
fn schemas_that_do_not_fit_together_are_refused() {
    let refusal = |leaves: &dyn Fn(usize) -> Vec<LeafSchema>| {
        save_plan(0, 2, leaves).err().expect("it was accepted").to_string()
    };
    let shapes = refusal(&|rank| vec![tensor("w", &[4 + rank], rows(2))]);
    assert!(shapes.contains("w: the ranks disagree"), "{shapes}");
    let absent = refusal(&|rank| Vec::from_iter((rank == 0).then(|| tensor("w", &[4], rows(2)))));
    assert!(absent.contains("rank 1, whose state lacks it"), "{absent}");
    let gap =
        refusal(&|rank| vec![tensor("w", &[5], Place::Boxes(vec![Region::new([3 * rank], [2])]))]);
    assert!(gap.starts_with("w: "), "{gap}");
}

#[test]
fn a_rule_that_fits_one_leaf_is_checked_again_for_another_shape_or_other_ranks() {
    let refusal = |leaves: &dyn Fn(usize) -> Vec<LeafSchema>| {
        save_plan(0, 3, leaves).err().expect("it was accepted").to_string()
    };
    // Rank 2 has no row of "a", so it may leave that out.
    let (a, b) = (tensor("a", &[2], rows(3)), |len| tensor("b", &[len], rows(3)));
    let longer = refusal(&|rank| if rank < 2 { vec![a.clone(), b(3)] } else { Vec::new() });
    assert!(longer.starts_with("b: its layout puts it on rank 2"), "{longer}");
    let fewer = refusal(&|rank| [a.clone(), b(2)][..2 - rank].to_vec());
    assert!(fewer.starts_with("b: its layout puts it on rank 1"), "{fewer}");
}
