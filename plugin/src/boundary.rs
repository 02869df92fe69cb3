//! Where errors and panics become NCCL's result codes, and its pointers become references.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use nccl_net_sys::NcclResult;
use nccl_net_sys::slot::{Out, Ptr};
use ofi_transport::{Error, ErrorKind, Result};

/// Runs one entry point, and logs its failure under the name of the call.
#[inline(always)]
pub fn guard(call: &'static str, action: impl FnOnce() -> Result<()>) -> NcclResult {
    match catch_unwind(AssertUnwindSafe(action)) {
        Ok(Ok(())) => NcclResult::SUCCESS,
        Ok(Err(error)) => fail(call, Some(error)),
        Err(_) => fail(call, None),
    }
}

/// Like `guard`, for a call that cannot fail. What `release` returns is dropped inside the guard.
pub fn guard_releasing<T>(call: &'static str, release: impl FnOnce() -> T) -> NcclResult {
    guard(call, || {
        release();
        Ok(())
    })
}

#[cold]
fn fail(call: &str, error: Option<Error>) -> NcclResult {
    let cause = error.as_ref().map_or_else(
        || "an internal error, which is a bug in ofi-nccl".into(),
        Error::to_string,
    );
    if call == "init" {
        tracing::warn!(
            "init failed: {cause}. NCCL will now fall back to sockets (or its own InfiniBand transport), unless NCCL_NET names this plugin"
        );
    } else {
        tracing::warn!("{call} failed: {cause}");
        if ofi_transport::aborts_on_error() {
            tracing::warn!("aborting the process, as OFI_NCCL_ABORT_ON_ERROR asks");
            std::process::abort();
        }
    }
    error.as_ref().map_or(NcclResult::INTERNAL_ERROR, code)
}

pub fn code(error: &Error) -> NcclResult {
    match error.kind() {
        ErrorKind::System => NcclResult::SYSTEM_ERROR,
        ErrorKind::Argument => NcclResult::INVALID_ARGUMENT,
        ErrorKind::Usage => NcclResult::INVALID_USAGE,
        ErrorKind::Remote => NcclResult::REMOTE_ERROR,
    }
}

/// Like `guard`, for a call that makes an object. `*out` is always written, since it arrives stale.
///
/// # Safety
/// `out` can be written.
#[inline(always)]
pub unsafe fn guard_making<T>(
    call: &'static str,
    out: Out,
    make: impl FnOnce() -> Result<Option<*const T>>,
) -> NcclResult {
    let mut made = ptr::null();
    let result = guard(call, || {
        make().map(|object| made = object.unwrap_or(ptr::null()))
    });
    // SAFETY: the caller vouches for it.
    unsafe { out.write(made.cast_mut().cast()) };
    result
}

/// Gives NCCL an object, until it hands it back to `take_back`.
pub fn give<T>(object: Box<T>) -> *const T {
    Box::into_raw(object)
}

/// # Safety
/// `object` is null, or came from `give` and is not used again.
pub unsafe fn take_back<T>(object: Ptr) -> Option<Box<T>> {
    // SAFETY: the caller vouches for it.
    (!object.is_null()).then(|| unsafe { Box::from_raw(object.cast()) })
}

/// # Safety
/// `object` is null, or is a `T` that lives for `'a`.
#[inline(always)]
pub unsafe fn borrow<'a, T>(object: Ptr, what: &'static str) -> Result<&'a T> {
    // SAFETY: the caller vouches for it.
    unsafe { object.cast::<T>().as_ref() }.ok_or_else(|| missing(what))
}

#[cold]
fn missing(what: &str) -> Error {
    Error::argument(format_args!("the {what} is NULL"))
}
