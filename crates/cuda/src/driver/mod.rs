//! A GPU through CUDA's driver API.
//!
//! cudarc's safe layer makes its context current on the calling thread, which would change the
//! job's current device. So each call is made between a push and a pop of the context.

mod lane;
mod library;
mod marks;

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUmemorytype, CUpointer_attribute, CUstreamCaptureMode, CUuuid,
};
use parking_lot::Mutex;

pub use library::gpu_count;
pub(crate) use library::{Signature, call, check, code, query};

use crate::{CudaError, Device, Fabric, Lane, Pending, Result, nccl};

static KNOWN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

/// A CUDA context, with the lanes that have been made in it.
pub struct Gpu {
    ordinal: usize,
    identity: [u8; 16],
    context: usize,
    /// Never freed: allocating and freeing pinned memory stall the whole device.
    idle: Mutex<Vec<lane::Parts>>,
    /// Keeps a context that cudarc made.
    owner: Option<Arc<CudaContext>>,
}

impl Gpu {
    /// The primary context of a GPU, which is made if there is none yet.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        let (device, mut context) = (handle(ordinal)?, null_mut());
        // SAFETY: the output is a local. The context is retained for the life of the process.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }
            .map_err(|it| it.on(ordinal))?;
        Self::find(ordinal, context, None)
    }

    /// The primary context of a GPU that this process uses already.
    pub fn in_use(ordinal: usize) -> Result<&'static Self> {
        let is_it = |gpu: &&Self| gpu.ordinal == ordinal && gpu.owner.is_none();
        if let Some(gpu) = KNOWN.lock().iter().copied().find(is_it) {
            return Ok(gpu);
        }
        let (device, mut is_active) = (handle(ordinal)?, 0);
        // SAFETY: the outputs are locals.
        unsafe { call!(cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active)) }?;
        match is_active {
            0 => Err(CudaError(format!("this process has no context on GPU {ordinal}"))),
            _ => Self::open(ordinal),
        }
    }

    /// The context of some memory of cudarc's.
    pub fn of(context: &Arc<CudaContext>) -> Result<&'static Self> {
        match context.is_primary() {
            true => Self::in_use(context.ordinal()),
            false => Self::find(context.ordinal(), context.cu_ctx(), Some(context.clone())),
        }
    }

    /// Fails unless the first and the last of these bytes are memory of this GPU.
    pub fn check_memory(&self, address: usize, len: usize) -> Result<()> {
        for end in [address, address.saturating_add(len.saturating_sub(1))] {
            let (mut kind, mut ordinal) = (0u32, -1i32);
            let mut asked = [
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            ];
            let mut answers = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
            // SAFETY: each answer is of its attribute's size, and any address may be asked about.
            self.enter(|| unsafe {
                call!(cuPointerGetAttributes(
                    2,
                    asked.as_mut_ptr(),
                    answers.as_mut_ptr(),
                    end as u64
                ))
            })?;
            if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 || ordinal != self.ordinal as i32 {
                let gpu = self.ordinal;
                return Err(CudaError(format!(
                    "the {len} bytes at {address:#x} are not memory of GPU {gpu}"
                )));
            }
        }
        Ok(())
    }

    fn find(
        ordinal: usize,
        context: CUcontext,
        owner: Option<Arc<CudaContext>>,
    ) -> Result<&'static Self> {
        let (mut known, context) = (KNOWN.lock(), context as usize);
        if let Some(gpu) = known.iter().find(|gpu| gpu.context == context) {
            return Ok(gpu);
        }
        let (device, mut uuid) = (handle(ordinal)?, CUuuid { bytes: [0; 16] });
        // SAFETY: the output is a local.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }?;
        let identity = uuid.bytes.map(|byte| byte.to_ne_bytes()[0]);
        let gpu =
            Box::leak(Box::new(Self { ordinal, identity, context, idle: Mutex::default(), owner }));
        known.push(gpu);
        Ok(gpu)
    }

    /// Does `work` in this context, and then restores the thread's own.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let within = || {
            // SAFETY: the context lives as long as the process.
            unsafe { call!(cuCtxPushCurrent_v2(self.context as CUcontext)) }?;
            // Otherwise a graph that another thread captures would forbid this one to wait or allocate.
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the argument is a local.
            let mut swap_modes = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
            let result = swap_modes().and_then(|()| {
                let result = work();
                swap_modes().and(result)
            });
            // SAFETY: it was pushed above, and the output is a local.
            let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
            result.and_then(|result| popped.map(|()| result))
        };
        within().map_err(|error| error.on(self.ordinal))
    }
}

fn handle(ordinal: usize) -> Result<CUdevice> {
    let (count, mut device) = (gpu_count()?, 0);
    if ordinal >= count {
        return Err(CudaError(format!("there is no GPU {ordinal}: this process sees {count}")));
    }
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) }.map(|()| device)
}

impl CudaError {
    fn on(self, ordinal: usize) -> Self {
        Self(format!("GPU {ordinal}: {self}"))
    }
}

impl Device for Gpu {
    fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn identity(&self) -> [u8; 16] {
        self.identity
    }

    unsafe fn mark(&'static self, stream: usize) -> Result<Box<dyn Pending>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { marks::Event::record(self, stream) }?))
    }

    fn mark_all(&'static self) -> Result<Box<dyn Pending>> {
        Ok(Box::new(marks::Drain::start(self)?))
    }

    fn lane(&'static self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(lane::Borrowed::from(self)?))
    }

    unsafe fn pin(&'static self, start: *mut u8, len: usize) -> Result<Box<dyn Send>> {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { lane::Registration::new(self, start, len) }?))
    }

    fn check_fabric(&self) -> Result<()> {
        nccl::library().and_then(|_| nccl::check_nonblocking())
    }

    fn new_fabric(&'static self) -> Result<Vec<u8>> {
        nccl::new_id(self)
    }

    fn join(&'static self, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Fabric>> {
        Ok(Box::new(nccl::Nccl::join(self, id, rank, size)?))
    }
}
