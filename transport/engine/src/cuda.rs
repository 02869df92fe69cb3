//! The little that GPUDirect needs from the CUDA driver, which is opened on first use.

use std::ffi::c_int;
use std::sync::LazyLock;

use cudarc::driver::sys;

use crate::{Error, Result};

// SAFETY: loading the driver library has no preconditions.
static PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });

/// The GPU that holds `address`. Providers use it only to pick a context, and default to the first.
pub(crate) fn device_of(address: usize) -> c_int {
    let mut device: c_int = 0;
    if *PRESENT {
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is an int, and the address is only looked up.
        let _ = unsafe {
            sys::cuPointerGetAttribute((&raw mut device).cast(), attribute, address as u64)
        };
    }
    device.max(0)
}

/// Makes what NICs have written to the calling thread's GPU visible to its kernels.
pub(crate) fn flush() -> Result<()> {
    if !*PRESENT {
        return Err(Error::usage(
            "OFI_NCCL_CUDA_FLUSH_ENABLE is set, but the CUDA driver cannot be loaded",
        ));
    }
    let target =
        sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
    // SAFETY: the call takes no pointers.
    unsafe { sys::cuFlushGPUDirectRDMAWrites(target, scope) }
        .result()
        .map_err(|error| {
            Error::system(format_args!(
                "cuFlushGPUDirectRDMAWrites: {:?}; try without OFI_NCCL_CUDA_FLUSH_ENABLE",
                error.0
            ))
        })
}
