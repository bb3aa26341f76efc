//! Reading an export's tensors a window at a time, and saying where their bytes go in the file.

use shardkeep::internal::{BlockMut, Reader, Scratch, Want};
use shardkeep::{Region, Result};
use shardkeep_format::Catalog;
use shardkeep_layout::{Dims, Grid, row_major_strides, slab_shape, window_shape};

use super::Item;

/// A part of a tensor that is read at once, and the shape of its stretches in the file.
pub(super) struct Window<'a> {
    pub(super) item: &'a Item,
    region: Region,
    stretch: Dims,
}

/// A worker's memory.
#[derive(Default)]
pub(super) struct Buffers {
    bytes: Vec<u8>,
    scratch: Scratch,
}

impl Window<'_> {
    pub(super) fn bytes(&self) -> usize {
        self.region.len() * self.item.dtype.size()
    }
}

/// Windows of about `limit` bytes. They are whole tiles, so that no chunk is read twice, unless the
/// stretches of one would then lie more than `reach` bytes apart.
pub(super) fn windows<'a>(
    catalog: &Catalog,
    item: &'a Item,
    limit: usize,
    reach: usize,
) -> impl Iterator<Item = Window<'a>> + use<'a> {
    let (array, shape) = (&catalog.arrays[item.array], item.region.shape());
    let elements = limit / item.dtype.size().max(array.dtype.size());
    let mut window = window_shape(shape, &array.tile, elements);
    let span: usize =
        window.iter().zip(row_major_strides(shape)).map(|(len, stride)| (len - 1) * stride).sum();
    if span > reach / item.dtype.size() {
        window = slab_shape(shape, elements);
    }
    let mut stretch = window.clone();
    let last_cut = window.iter().zip(&array.shape).rposition(|(window, len)| window < len);
    stretch[..last_cut.unwrap_or(0)].fill(1);
    let regions = Grid::new(&item.region, &window).into_tiles();
    regions.map(move |region| Window { item, region, stretch: stretch.clone() })
}

/// Reads `batch`, and passes each stretch to `write` with its item and its offset in the file.
/// Returns the bytes.
pub(super) fn copy(
    (reader, catalog): (&Reader<'_>, &Catalog),
    batch: &[Window<'_>],
    buffers: &mut Buffers,
    mut write: impl FnMut(&Item, u64, &[u8]) -> Result<()>,
) -> Result<u64> {
    buffers.bytes.resize(batch.iter().map(Window::bytes).sum(), 0);
    let mut rest = &mut buffers.bytes[..];
    let wants = batch.iter().map(|window| {
        let place = rest.split_off_mut(..window.bytes()).expect("the buffer fits the batch");
        Want {
            array: window.item.array,
            into: BlockMut::dense(window.item.dtype, window.region.clone(), place),
        }
    });
    reader.fill(wants.collect(), &mut buffers.scratch)?;
    let mut rest = &buffers.bytes[..];
    for Window { item, region, stretch } in batch {
        let (shape, size) = (&catalog.arrays[item.array].shape, item.dtype.size());
        for stretch in Grid::new(region, stretch).into_tiles() {
            let skipped = (stretch.start_in(shape) - item.region.start_in(shape)) * size;
            let bytes =
                rest.split_off(..stretch.len() * size).expect("stretches fill their window");
            write(item, item.offset + skipped as u64, bytes)?;
        }
    }
    Ok(buffers.bytes.len() as u64)
}
