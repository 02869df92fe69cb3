//! Copies and additions on private CUDA streams, while the user's kernels run.
//!
//! Whatever may wait for the whole GPU (allocating, loading the kernel) is done in `open`. After
//! that we only queue work, and learn of its end from status words that the streams write.

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use ofi_settings::Settings;
use ofi_transport::Result;

use crate::driver::{Context, PRESENT, cuda, failure};
use crate::order::{Bytes, Device, SLOT_SIZE, STAGING, Slot};

const PTX: &str = concat!(include_str!("add.ptx"), "\0");
/// A cache line for each status word.
const STATUS_STRIDE: usize = 64;

struct Gpu {
    context: Context,
    /// By way.
    streams: [sys::CUstream; 2],
    module: sys::CUmodule,
    add: sys::CUfunction,
    /// Pinned: `buffers` bytes of staging buffers, and then the status words.
    pinned: *mut c_void,
    buffers: usize,
    /// For each slot, what its last mark writes, and when that was queued.
    marks: Vec<(u32, Instant)>,
    stall_warning: Duration,
    timeout: Duration,
    stalled: bool,
}

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl Send for Gpu {}

impl Gpu {
    fn open(settings: &Settings, staging: bool) -> Result<Self> {
        let slots = settings.stream_pool_size;
        let mut gpu = Self {
            context: Context::open(settings)?,
            streams: [null_mut(); 2],
            module: null_mut(),
            add: null_mut(),
            pinned: null_mut(),
            buffers: if staging { slots * SLOT_SIZE } else { 0 },
            marks: vec![(0, Instant::now()); slots],
            stall_warning: settings.stall_warning,
            timeout: settings.peer_timeout,
            stalled: false,
        };
        let _visit = gpu.context.visit()?;
        let (mut least, mut greatest) = (0, 0);
        cuda!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
        for stream in &mut gpu.streams {
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            cuda!(cuStreamCreateWithPriority(stream, flags, greatest))?;
        }
        let size = gpu.buffers + slots * STATUS_STRIDE;
        cuda!(cuMemHostAlloc(
            &mut gpu.pinned,
            size,
            sys::CU_MEMHOSTALLOC_DEVICEMAP
        ))?;
        (0..slots).for_each(|slot| gpu.status(Slot(slot)).store(0, Release));
        cuda!(cuModuleLoadData(&mut gpu.module, PTX.as_ptr().cast()))?;
        cuda!(cuModuleGetFunction(
            &mut gpu.add,
            gpu.module,
            c"ofi_nccl_signal".as_ptr()
        ))?;
        // A kernel's first launch may wait for those that are running, which may be waiting for it.
        let inbound = Slot(1);
        gpu.add(inbound, gpu.status(inbound).as_ptr().expose_provenance(), 0)?;
        cuda!(cuStreamSynchronize(gpu.stream(inbound)))?;
        Ok(gpu)
    }

    fn stream(&self, slot: Slot) -> sys::CUstream {
        self.streams[slot.way() as usize]
    }

    fn status(&self, slot: Slot) -> &AtomicU32 {
        let offset = self.buffers + slot.0 * STATUS_STRIDE;
        // SAFETY: the pool has as many slots as the allocation has words.
        unsafe { AtomicU32::from_ptr(self.pinned.byte_add(offset).cast()) }
    }

    fn add(&self, slot: Slot, address: usize, value: u64) -> Result<()> {
        let mut arguments = [address as u64, value];
        let mut pointers = arguments
            .each_mut()
            .map(|argument| ptr::from_mut(argument).cast());
        let (stream, pointers) = (self.stream(slot), pointers.as_mut_ptr());
        cuda!(cuLaunchKernel(
            self.add,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            stream,
            pointers,
            null_mut()
        ))
    }

    /// A stream that has faulted, or cannot run, never writes its status word.
    #[cold]
    fn on_overdue(&mut self, slot: Slot, waited: Duration) -> Result<()> {
        const ADVICE: &str = "a kernel that waits for a signal may fill the GPU, or other work waiting for it may block our streams; set OFI_NCCL_PRIVATE_CUDA_CONTEXT=1";
        let _visit = self.context.visit()?;
        // SAFETY: the stream is ours.
        match unsafe { sys::cuStreamQuery(self.stream(slot)) } {
            CUresult::CUDA_SUCCESS => return Ok(()),
            CUresult::CUDA_ERROR_NOT_READY => {}
            code => return Err(failure(format_args!("the GPU has failed: {code:?}"))),
        }
        if waited > self.timeout {
            return Err(failure(format_args!(
                "the GPU has not run a copy or signal for {:?} (OFI_NCCL_PEER_TIMEOUT): {ADVICE}",
                self.timeout
            )));
        }
        if !std::mem::replace(&mut self.stalled, true) {
            tracing::warn!(
                "the GPU has not run a copy or signal for {:?}: {ADVICE}",
                self.stall_warning
            );
        }
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Ok(_visit) = self.context.visit() {
            for &stream in self.streams.iter().filter(|stream| !stream.is_null()) {
                let _ = cuda!(cuStreamDestroy_v2(stream));
            }
            if !self.module.is_null() {
                let _ = cuda!(cuModuleUnload(self.module));
            }
            if !self.pinned.is_null() {
                let _ = cuda!(cuMemFreeHost(self.pinned));
            }
        }
    }
}

/// Host memory, and the GPU from the first window that is on one.
#[derive(Default)]
pub struct Memory(Option<Gpu>);

impl Memory {
    /// Returns the staging buffers, if `staging` asks for them.
    pub fn open_gpu(&mut self, settings: &Settings, staging: bool) -> Result<Option<Bytes>> {
        // The NIC needs no help with data. Without a driver only a signal fails.
        if self.0.is_none() && *PRESENT {
            self.0 = Some(Gpu::open(settings, staging)?);
        }
        let buffers = |gpu: &mut Gpu| Bytes {
            region: STAGING,
            address: gpu.pinned.expose_provenance(),
            len: gpu.buffers,
        };
        staging.then(|| self.gpu().map(buffers)).transpose()
    }

    fn gpu(&mut self) -> Result<&mut Gpu> {
        let absent =
            || failure("GPU memory needs the CUDA driver, and libcuda.so cannot be loaded");
        self.0.as_mut().ok_or_else(absent)
    }

    fn on_gpu(&mut self, action: impl FnOnce(&mut Gpu) -> Result<()>) -> Result<()> {
        let gpu = self.gpu()?;
        let _visit = gpu.context.visit()?;
        action(gpu)
    }
}

impl Device for Memory {
    fn buffer(&self, slot: Slot) -> usize {
        self.0.as_ref().map_or(0, |gpu| gpu.pinned.addr()) + slot.0 * SLOT_SIZE
    }

    fn copy(&mut self, slot: Slot, from: usize, to: usize, len: usize) -> Result<()> {
        self.on_gpu(|gpu| cuda!(cuMemcpyAsync(to as u64, from as u64, len, gpu.stream(slot))))
    }

    fn add_on_gpu(&mut self, slot: Slot, address: usize, value: u64) -> Result<()> {
        self.on_gpu(|gpu| gpu.add(slot, address, value))
    }

    fn mark(&mut self, slot: Slot) -> Result<()> {
        self.on_gpu(|gpu| {
            let value = gpu.marks[slot.0].0.wrapping_add(1);
            let word = gpu.status(slot).as_ptr().expose_provenance() as u64;
            cuda!(cuStreamWriteValue32_v2(gpu.stream(slot), word, value, 0))?;
            gpu.marks[slot.0] = (value, Instant::now());
            Ok(())
        })
    }

    fn is_done(&mut self, slot: Slot) -> Result<bool> {
        let Some(gpu) = &mut self.0 else {
            return Ok(true);
        };
        let (value, queued) = gpu.marks[slot.0];
        if gpu.status(slot).load(Acquire) == value {
            return Ok(true);
        }
        let waited = queued.elapsed();
        if waited > gpu.stall_warning.min(gpu.timeout) {
            gpu.on_overdue(slot, waited)?;
        }
        Ok(false)
    }

    fn add_on_host(&mut self, address: usize, value: u64) {
        // SAFETY: `order` has checked that this is an aligned word of a registered host window.
        unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) }
            .fetch_add(value, Release);
    }
}
