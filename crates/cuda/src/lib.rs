//! What the engine needs of a GPU, and with the feature `driver`, CUDA's and NCCL's way of doing it.
//!
//! Only the copy engines are used. There are no kernels to build, and none to take cores from the job.

#[cfg(feature = "driver")]
mod driver;
#[cfg(feature = "driver")]
mod nccl;

#[cfg(feature = "driver")]
pub use {driver::Gpu, driver::gpu_count, nccl::nccl_version};

/// A failure of the driver or of NCCL, or the reason why there is none to call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CudaError(pub String);

type Result<T> = std::result::Result<T, CudaError>;

/// The size of a lane's pinned buffer.
pub const LANE_BYTES: usize = 4 << 20;
/// The most that a fabric sends, or receives, in one exchange.
pub const EXCHANGE_BYTES: usize = 16 << 20;
/// The longest distance between rows that any GPU accepts.
pub const MAX_PITCH: usize = i32::MAX as usize;

/// One context on one GPU. It lasts as long as the process, and no call changes the thread's own.
pub trait Device: Sync {
    /// Its number in this process.
    fn ordinal(&self) -> usize;

    /// The same in all processes that use this GPU.
    fn identity(&self) -> [u8; 16];

    /// The work that is in `stream` now.
    ///
    /// # Safety
    /// The stream must be a live one of this context, or one of CUDA's default streams.
    unsafe fn mark(&'static self, stream: usize) -> Result<Box<dyn Pending>>;

    /// The work that is in any stream now.
    fn mark_all(&'static self) -> Result<Box<dyn Pending>>;

    /// An idle lane, which goes back to the device when it is dropped.
    fn lane(&'static self) -> Result<Box<dyn Lane>>;

    /// Pins host memory for all devices, until the result is dropped.
    ///
    /// # Safety
    /// The bytes must stay mapped until then.
    unsafe fn pin(&'static self, start: *mut u8, len: usize) -> Result<Box<dyn Send>>;

    /// Fails if this process cannot make a fabric that keeps a deadline.
    fn check_fabric(&self) -> Result<()>;

    /// What all ranks need to `join`. One rank makes it.
    fn new_fabric(&'static self) -> Result<Vec<u8>>;

    /// Starts to join. The fabric is pending until all ranks have.
    fn join(&'static self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Fabric>>;
}

/// Work that goes on without this thread.
pub trait Pending {
    /// Never waits.
    fn is_done(&mut self) -> Result<bool>;
}

/// A private stream, with a pinned buffer of [`LANE_BYTES`].
pub trait Lane {
    /// The pinned buffer. What a copy writes to it is there after [`Lane::wait`].
    fn staging(&self) -> *mut u8;

    /// Queues a copy.
    ///
    /// # Safety
    /// Each side must be this device's memory or pinned, and stay valid until the next `wait`.
    unsafe fn copy(&mut self, rows: &Rows) -> Result<()>;

    /// Sleeps until all its copies are done. After a failure, none of them is still to come.
    fn wait(&mut self) -> Result<()>;
}

/// `depth` slices of `height` rows of `width` bytes: what the driver copies in one call.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Rows {
    pub from: Side,
    pub to: Side,
    pub width: usize,
    pub height: usize,
    pub depth: usize,
}

/// Where some [`Rows`] lie.
#[derive(Debug, Clone, Copy)]
pub struct Side {
    /// The first byte.
    pub address: usize,
    /// Whether that is on the device.
    pub is_device: bool,
    /// The bytes from one row to the next: at least the width, and at most [`MAX_PITCH`].
    pub pitch: usize,
    /// The rows from one slice to the next: at least the height.
    pub slice_rows: usize,
}

/// Carries bytes between the ranks' GPUs. Dropping it aborts whatever is under way.
///
/// It is pending while it joins or exchanges, and unusable after a failure.
pub trait Fabric: Pending + Send {
    /// This rank's GPU.
    fn device(&self) -> &'static dyn Device;

    /// The device addresses of the outbox and of the inbox, each of [`EXCHANGE_BYTES`], once it has joined.
    fn buffers(&self) -> [usize; 2];

    /// Starts to send from the outbox and to receive into the inbox, once it is not pending. The
    /// other ranks must make the matching calls.
    fn exchange(&mut self, send: Transfer, receive: Transfer);
}

/// Another rank and a number of bytes, or nothing.
pub type Transfer = Option<(usize, usize)>;
