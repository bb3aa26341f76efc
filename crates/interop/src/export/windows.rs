//! Reading an export's tensors one window at a time, and finding their bytes' offsets in the file.

use shardkeep_core::{BlockMut, Reader, Result, Scratch, Want};
use shardkeep_format::Catalog;
use shardkeep_layout::{Dims, Grid, Region, row_major_strides, slab_shape, window_shape};

use crate::output::Item;

/// A part of a tensor that is read at once.
pub(super) struct Window<'a> {
    item: &'a Item,
    region: Region,
    /// The shape of the runs of elements that are contiguous in the file.
    run: Dims,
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

/// Cuts `item` into windows of about `limit` bytes. They are whole tiles, so that no chunk is read
/// twice, unless a window would then span more than `max_span` bytes of the file.
pub(super) fn windows<'a>(
    catalog: &Catalog,
    item: &'a Item,
    limit: usize,
    max_span: usize,
) -> impl Iterator<Item = Window<'a>> + use<'a> {
    let (array, shape) = (&catalog.arrays[item.array], item.region.shape());
    let elements = limit / item.dtype.size().max(array.dtype.size());
    let mut window = window_shape(shape, &array.tile, elements);
    let span: usize =
        window.iter().zip(row_major_strides(shape)).map(|(len, stride)| (len - 1) * stride).sum();
    if span > max_span / item.dtype.size() {
        window = slab_shape(shape, elements);
    }
    let mut run = window.clone();
    let last_cut = window.iter().zip(&array.shape).rposition(|(window, len)| window < len);
    run[..last_cut.unwrap_or(0)].fill(1);
    let regions = Grid::new(&item.region, &window).into_tiles();
    regions.map(move |region| Window { item, region, run: run.clone() })
}

/// Reads `batch`, and passes each contiguous run to `write` with its item and its offset in the
/// file. Returns the number of bytes.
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
        let into = BlockMut::dense(window.item.dtype, window.region.clone(), place);
        Want { array: window.item.array, into }
    });
    reader.fill(wants.collect(), &mut buffers.scratch)?;
    let mut rest = &buffers.bytes[..];
    for Window { item, region, run } in batch {
        let (shape, size) = (&catalog.arrays[item.array].shape, item.dtype.size());
        for run in Grid::new(region, run).into_tiles() {
            let skipped = (run.start_in(shape) - item.region.start_in(shape)) * size;
            let bytes = rest.split_off(..run.len() * size).expect("runs fill their window");
            write(item, item.offset + skipped as u64, bytes)?;
        }
    }
    Ok(buffers.bytes.len() as u64)
}
