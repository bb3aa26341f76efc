//! A manifest's body, in a valid envelope so that the checksum does not turn the fuzzer away.

#![no_main]

use shardkeep_format::{Manifest, VERSION, checksum};
use shardkeep_layout::{Distribution, Grid, Region};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let _ = (Manifest::decode(body), Manifest::peek_commit(body));
    let mut bytes =
        [b"SHRDKEEP", &VERSION.to_le_bytes()[..], &body.len().to_le_bytes(), body].concat();
    bytes.extend(checksum(&bytes).to_le_bytes());
    let summary = Manifest::summarise(&bytes);
    let Ok(manifest) = Manifest::decode(&bytes) else { return };
    assert_eq!(summary.unwrap().commit.id, manifest.commit.id);
    assert_eq!(Manifest::decode(&manifest.encode().unwrap()).unwrap().catalog, manifest.catalog);
    let _ = manifest.check_room();

    // What passes the checks must be safe to plan with. Large meshes would only slow the search.
    let is_small =
        |it: &Distribution| !matches!(it, Distribution::Rule(rule) if rule.mesh.size() > 64);
    for array in manifest.catalog.arrays.iter().filter(|array| is_small(&array.distribution)) {
        let (tiling, whole) =
            (array.distribution.tiling(&array.shape).unwrap(), Region::whole(&array.shape));
        assert_eq!(tiling.overlaps(&whole).map(|it| it.1.len()).sum::<usize>(), whole.len());
        for held in array.distribution.held(&array.shape, 0) {
            let grid = Grid::new(&held.region, &array.tile);
            assert!(held.region.contains(&grid.tile(grid.count() - 1)));
            assert!(array.spread.writer(grid.count() - 1, grid.count(), held.copies) < held.copies);
        }
    }
});
