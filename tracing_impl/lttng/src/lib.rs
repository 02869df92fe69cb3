//! The LTTng-UST provider. It is a library of its own, so that only a process that asks for
//! LTTng needs `liblttng-ust`.
#![cfg(lttng)]

use std::ffi::{c_char, c_void};

unsafe extern "C" {
    fn ofi_find_tracepoint(name: *const c_char) -> *const c_void;
}

/// The function that fires the tracepoint called `name`, or null. The suffix changes with
/// those functions' arguments.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ofi_nccl_tracepoint_v1(name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    unsafe { ofi_find_tracepoint(name) }
}
