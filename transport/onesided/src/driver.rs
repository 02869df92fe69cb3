//! Calling CUDA's driver, and the context that we call it in.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use ofi_settings::Settings;
use ofi_transport::{Error, ErrorKind, Result};

/// How many work queues CUDA spreads a context's streams over, unless it is told otherwise.
const USUAL_QUEUES: u32 = 8;

// SAFETY: loading the driver library has no preconditions.
pub static PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });

/// Calls the driver, and names the call in its error.
macro_rules! cuda {
    ($call:ident($($argument:expr),*)) => {
        // SAFETY: every use passes handles that we own, live out-pointers, and addresses within
        // our own allocations or a registered window.
        match unsafe { sys::$call($($argument),*) } {
            CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(failure(format_args!("{}: {code:?}", stringify!($call)))),
        }
    };
}
pub(crate) use cuda;

pub fn failure(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::System, message)
}

/// Fails if there is a CUDA driver, and it is too old to write status words. It touches no GPU.
pub fn check_driver() -> Result<()> {
    let mut version = 0;
    if *PRESENT && cuda!(cuDriverGetVersion(&mut version)).is_ok() && version < 12000 {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(failure(format_args!(
            "they need a driver for CUDA 12, and this one is for {major}.{minor}"
        )));
    }
    Ok(())
}

fn has_few_queues(device: sys::CUdevice) -> bool {
    let asked = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok();
    let asked = asked.and_then(|text| text.trim().parse::<u32>().ok());
    asked.map_or_else(|| is_under_mps(device), |queues| queues < USUAL_QUEUES)
}

/// MPS gives its clients fewer queues. The attribute is newer than the bindings for CUDA 12.0.
fn is_under_mps(device: sys::CUdevice) -> bool {
    const MPS_ENABLED: c_int = 133;
    type GetAttribute = unsafe extern "C" fn(*mut c_int, c_int, sys::CUdevice) -> c_int;
    let mut enabled = 0;
    // SAFETY: that is the function's signature, and it refuses an attribute that it does not know.
    unsafe {
        let get = sys::culib().get::<GetAttribute>(b"cuDeviceGetAttribute");
        get.is_ok_and(|get| get(&mut enabled, MPS_ENABLED, device) == 0) && enabled != 0
    }
}

pub struct Context {
    raw: sys::CUcontext,
    device: sys::CUdevice,
    private: bool,
}

impl Context {
    /// On the calling thread's GPU, which NCCL sets before it registers memory.
    ///
    /// Work that waits for a spinning kernel blocks its whole queue, with any stream of ours that
    /// is on it. A context of our own has its own queues, but takes turns on the GPU.
    pub fn open(settings: &Settings) -> Result<Self> {
        let (mut device, mut raw) = (0, null_mut());
        cuda!(cuCtxGetDevice(&mut device))?;
        let private = (settings.private_cuda_context).unwrap_or_else(|| has_few_queues(device));
        if private {
            tracing::info!(
                "one-sided operations get a CUDA context of their own (OFI_NCCL_PRIVATE_CUDA_CONTEXT)"
            );
            let _relaxed = Relaxed::new()?;
            cuda!(cuCtxCreate_v3(&mut raw, null_mut(), 0, 0, device))?;
            cuda!(cuCtxPopCurrent_v2(&mut null_mut()))?;
        } else {
            cuda!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self {
            raw,
            device,
            private,
        })
    }

    pub fn visit(&self) -> Result<Visit> {
        let _relaxed = Relaxed::new()?;
        cuda!(cuCtxPushCurrent_v2(self.raw))?;
        Ok(Visit { _relaxed })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _relaxed = Relaxed::new();
        let _ = if self.private {
            cuda!(cuCtxDestroy_v2(self.raw))
        } else {
            cuda!(cuDevicePrimaryCtxRelease_v2(self.device))
        };
    }
}

/// While it lives, the context is current.
pub struct Visit {
    _relaxed: Relaxed,
}

impl Drop for Visit {
    fn drop(&mut self) {
        let _ = cuda!(cuCtxPopCurrent_v2(&mut null_mut()));
    }
}

/// While it lives, this thread's calls do not spoil a graph that is being captured.
struct Relaxed(sys::CUstreamCaptureMode);

impl Relaxed {
    fn new() -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        cuda!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        let _ = cuda!(cuThreadExchangeStreamCaptureMode(&mut self.0));
    }
}
