//! Making and closing comms, and registering their memory.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use nccl_net_sys::slot::{DeviceOut, Out, Ptr};
use nccl_net_sys::{CommConfig, NcclResult, PTR_CUDA, PTR_HOST};
use ofi_transport::{Comm, DmaBuf, Error, HANDLE_SIZE, Listener, MemoryHandle};

use crate::boundary::{borrow, give, guard, guard_making, guard_releasing, take_back};
use crate::lifecycle::{Communicator, traffic_class};

const CONTEXT: &str = "context (has init succeeded?)";

pub unsafe extern "C" fn listen(context: Ptr, device: c_int, handle: Ptr, out: Out) -> NcclResult {
    // SAFETY: the context is ours, and NCCL passes room for a handle and for the listener.
    unsafe {
        guard_making("listen", out, || {
            let owner: &Communicator = borrow(context, CONTEXT)?;
            let (listener, bytes) = owner.context.listen(device as usize, owner.traffic_class)?;
            handle.cast::<[u8; HANDLE_SIZE]>().write(bytes);
            // The context holds the listener for NCCL.
            Ok(Some(Arc::as_ptr(&listener)))
        })
    }
}

pub unsafe extern "C" fn connect(
    context: Ptr,
    device: c_int,
    handle: Ptr,
    out: Out,
    _: DeviceOut,
) -> NcclResult {
    // SAFETY: the same contract, with no configuration.
    unsafe { connect_with(context, std::ptr::null_mut(), device, handle, out) }
}

/// v10 gives the traffic class with each connection, and later versions with the context.
pub unsafe fn connect_with(
    context: Ptr,
    config: *mut CommConfig,
    device: c_int,
    handle: Ptr,
    out: Out,
) -> NcclResult {
    // SAFETY: the context is ours, the configuration is null or valid, and NCCL passes a whole handle and room for the comm.
    unsafe {
        guard_making("connect", out, || {
            let owner: &Communicator = borrow(context, CONTEXT)?;
            let class = traffic_class(config.as_ref()).or(owner.traffic_class);
            let comm = owner
                .context
                .connect(device as usize, class, borrow(handle, "handle")?)?;
            Ok(comm.map(give))
        })
    }
}

pub unsafe extern "C" fn accept(listener: Ptr, out: Out, _: DeviceOut) -> NcclResult {
    // SAFETY: the listener is ours, and NCCL passes room for the comm.
    unsafe {
        guard_making("accept", out, || {
            Ok(borrow::<Listener>(listener, "listener")?
                .accept()?
                .map(give))
        })
    }
}

pub unsafe extern "C" fn close_listen(listener: Ptr) -> NcclResult {
    guard_releasing("closeListen", || {
        // SAFETY: the listener is null or ours, and is freed only when `close`'s result is dropped.
        unsafe { listener.cast::<Listener>().as_ref() }.and_then(Listener::close)
    })
}

pub unsafe extern "C" fn close_comm(comm: Ptr) -> NcclResult {
    // SAFETY: the comm is null or ours, and this is its last use.
    guard_releasing("close", || unsafe { take_back::<Comm>(comm) })
}

pub unsafe extern "C" fn reg_mr(
    comm: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    out: Out,
) -> NcclResult {
    // SAFETY: the same contract, with no DMA-BUF.
    unsafe { reg_mr_dma_buf(comm, data, size, kind, 0, -1, out) }
}

pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: Ptr,
    data: Ptr,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    out: Out,
) -> NcclResult {
    // SAFETY: the comm is ours, the descriptor is open during the call, and NCCL frees the memory only after `dereg_mr`.
    unsafe {
        guard_making("regMr", out, || {
            if kind != PTR_HOST && kind != PTR_CUDA {
                return Err(Error::argument(format_args!(
                    "{kind} is not a kind of memory"
                )));
            }
            let dmabuf = (fd >= 0).then(|| DmaBuf {
                fd: BorrowedFd::borrow_raw(fd),
                offset,
            });
            Ok(Some(give(borrow::<Comm>(comm, "comm")?.register(
                data.expose_provenance(),
                size,
                kind == PTR_CUDA,
                dmabuf,
            )?)))
        })
    }
}

pub unsafe extern "C" fn dereg_mr(comm: Ptr, memory: Ptr) -> NcclResult {
    // SAFETY: the comm and the handle are null or ours, and this is the handle's last use.
    guard("deregMr", || unsafe {
        if !memory.is_null() {
            borrow::<Comm>(comm, "comm")?.deregister(borrow(memory, "memory handle")?)?;
            take_back::<MemoryHandle>(memory);
        }
        Ok(())
    })
}
