//! One-sided operations: `ncclGinPlugin_v11` and `v13`, and `ncclRmaPlugin_v14` to `v16`.
//!
//! `tables` adapts each version to the signatures that `setup` and `operations` implement. Only
//! listeners and groups are objects. Instances, memory handles and requests are numbers in the
//! guise of pointers, because NCCL mixes up, repeats and leaks them.

mod operations;
mod setup;
mod tables;

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use nccl_net_sys::NcclResult;
use nccl_net_sys::slot::Ptr;
use ofi_onesided::Group;
use ofi_transport::{Error, Result};

use crate::boundary::{borrow, code, guard};

/// What NCCL holds as a group, and as each of its contexts.
struct Collective {
    group: Group,
    /// Tells its memory handles from other groups'. NCCL's queues keep 63 bits of a handle.
    serial: u32,
    failure_logged: AtomicBool,
}

impl Collective {
    fn new(group: Group) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self {
            group,
            serial: MADE.fetch_add(1, Relaxed) % (1 << 30) + 1,
            failure_logged: false.into(),
        }
    }

    /// # Safety
    /// `object` is null, or came from `connect` and stays open for `'a`.
    unsafe fn at<'a>(object: Ptr) -> Result<&'a Self> {
        // SAFETY: the caller vouches for it.
        unsafe { borrow(object, "group") }
    }

    fn handle(&self, window: u32) -> *const () {
        ptr::without_provenance((self.serial as usize) << 32 | window as usize)
    }

    fn window(&self, handle: Ptr) -> Result<u32> {
        if handle.addr() >> 32 != self.serial as usize {
            return Err(Error::argument(
                "a memory handle is NULL, or belongs to another group",
            ));
        }
        Ok(handle.addr() as u32)
    }
}

/// Like `guard`, for calls that NCCL repeats in a loop whatever they return: it logs once.
///
/// # Safety
/// As for `Collective::at`.
unsafe fn guard_polling(
    call: &'static str,
    object: Ptr,
    poll: impl FnOnce(&Group) -> Result<()>,
) -> NcclResult {
    let mut repeated = None;
    let result = guard(call, || {
        // SAFETY: the caller vouches for it.
        let collective = unsafe { Collective::at(object) }?;
        match poll(&collective.group) {
            Err(error) if collective.failure_logged.swap(true, Relaxed) => {
                repeated = Some(code(&error))
            }
            outcome => outcome?,
        }
        Ok(())
    });
    repeated.unwrap_or(result)
}
