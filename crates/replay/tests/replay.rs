//! Philox against its published answers, and what is built on it against naive models.

use std::collections::{HashMap, HashSet};

use shardkeep_replay::{Dropout, Row, SampleOrder, philox};

/// From `kat_vectors` of Random123, by D. E. Shaw Research.
#[test]
fn philox_gives_its_known_answers() {
    assert_eq!(philox([0; 4], [0; 2]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
    assert_eq!(philox([!0; 4], [!0; 2]), [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]);
    assert_eq!(
        philox([0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344], [0xa4093822, 0x299f31d0]),
        [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
    );
}

fn epoch(order: SampleOrder) -> Vec<u64> {
    (0..).map_while(|position| order.sample(position)).collect()
}

#[test]
fn an_epoch_has_each_sample_once() {
    for len in (0..70).chain([255, 256, 257, 4097]) {
        let mut samples = epoch(SampleOrder::shuffled(len, 5, len));
        samples.sort_unstable();
        assert_eq!(samples, Vec::from_iter(0..len));
        assert_eq!(samples, epoch(SampleOrder::sequential(len, 5, len)));
    }
    for len in [1_000_000_000, u64::MAX] {
        let order = SampleOrder::shuffled(len, 0, 0);
        let last = HashSet::<_>::from_iter((len - 1000..len).map(|at| order.sample(at).unwrap()));
        assert!(last.len() == 1000 && last.iter().all(|&sample| sample < len));
        assert!((400..600).contains(&last.iter().filter(|&&sample| sample < len / 2).count()));
    }
}

#[test]
fn all_orders_of_a_small_dataset_are_equally_likely() {
    let mut counts = HashMap::<_, f64>::new();
    (0..4800).for_each(|at| {
        *counts.entry(epoch(SampleOrder::shuffled(4, at / 60, at % 60))).or_default() += 1.0
    });
    let chi_square: f64 = counts.values().map(|count| (count - 200.0).powi(2) / 200.0).sum();
    // With 23 degrees of freedom, 50 is passed once in a thousand.
    assert!(counts.len() == 24 && chi_square < 50.0, "{chi_square}");
}

fn mask(dropout: Dropout, step: u64, rows: &[Row], shape: &[usize]) -> Vec<u8> {
    let mut mask = vec![9; rows.len() * shape.iter().product::<usize>()];
    dropout.fill(step, rows, shape, 1, &mut mask).unwrap();
    mask
}

#[test]
fn a_mask_is_philox_at_each_elements_coordinates_on_any_number_of_threads() {
    let (dropout, rows) = (Dropout::new(0.3, 1, "layer").unwrap(), [7.into(), 2.into(), 9.into()]);
    let shapes: [&[usize]; 7] =
        [&[], &[0, 3], &[513], &[70, 3], &[2, 3, 4, 9], &[2, 3, 2, 1, 2, 17], &[301, 1001]];
    for shape in shapes {
        let (keys, counted) =
            (dropout.keys(4, &rows, shape), &shape[shape.len().saturating_sub(4)..]);
        let element = |mut at: usize| {
            let mut counter = [0; 4];
            for (coordinate, len) in counter.iter_mut().zip(counted.iter().rev()) {
                (*coordinate, at) = ((at % len) as u32, at / len);
            }
            let lane = counter[0] as usize % 8;
            counter[0] /= 8;
            u8::from(philox(counter, keys[at])[lane / 2] >> (lane % 2 * 16) & 0xffff >= 19661)
        };
        let mut actual = mask(dropout, 4, &rows, shape);
        let expected = Vec::from_iter((0..actual.len()).map(element));
        assert!(actual == expected, "{shape:?}");
        actual.fill(9);
        dropout.fill_on(3, 4, &rows, shape, 1, &mut actual).unwrap();
        assert!(actual == expected, "{shape:?}");
    }
}

#[test]
fn each_part_of_the_address_gives_an_independent_mask() {
    let at = |seed, layer, step, sample, call| {
        mask(Dropout::new(0.5, seed, layer).unwrap(), step, &[Row::new(sample, call)], &[100, 100])
    };
    let masks = [
        (0, "a", 0, 0, 0),
        (1, "a", 0, 0, 0),
        (0, "b", 0, 0, 0),
        (0, "a\0", 0, 0, 0),
        (0, "a", 1, 0, 0),
        (0, "a", 0, 1, 0),
        (0, "a", 0, 0, 1),
    ]
    .map(|(seed, layer, step, sample, call)| at(seed, layer, step, sample, call));
    for (number, first) in masks.iter().enumerate() {
        for second in &masks[..number] {
            let both = first.iter().zip(second).filter(|pair| pair == &(&1, &1)).count();
            assert!((2300..2700).contains(&both), "{both}");
        }
    }
}

#[test]
fn the_ends_of_the_range_keep_all_or_nothing_and_bad_arguments_are_errors() {
    for (p, kept) in [(0.0, 1), (1.0, 0)] {
        assert!(
            mask(Dropout::new(p, 0, "").unwrap(), 0, &[0.into()], &[1 << 19])
                .iter()
                .all(|&it| it == kept)
        );
    }
    assert!([-0.1, 1.1, f64::NAN].iter().all(|&p| Dropout::new(p, 0, "").is_err()));
    assert!(Dropout::new(0.5, 0, "").unwrap().fill(0, &[0.into()], &[3], 1, &mut [0; 4]).is_err());
}

/// Runs that are resumed by a later release depend on these. They must never change.
#[test]
fn results_are_pinned() {
    let order = SampleOrder::shuffled(10, 1, 2);
    let dropout = Dropout::new(0.5, 1, "blocks.0.dropout").unwrap();
    let bits = mask(dropout, 2, &[Row::new(3, 4)], &[2, 1, 1, 2, 12]);
    let bits: String = bits.iter().map(u8::to_string).collect();
    assert_eq!(
        (
            epoch(order),
            order.seed(3, 4),
            SampleOrder::shuffled(1_000_000_000, 1, 2).sample(3),
            &*bits
        ),
        (
            vec![0, 9, 4, 2, 8, 7, 5, 3, 6, 1],
            7165612776755683742,
            Some(996406856),
            "110001011111110011111110111000000101010011001000"
        )
    );
}
