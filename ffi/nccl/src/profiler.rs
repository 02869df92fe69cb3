//! The profiler callback that NCCL passes to `init`, from v10.

use core::ffi::{c_int, c_void};

use crate::NcclResult;

/// `ncclProfilerCallback_t`. `phandle` is the one given to `isend` or `irecv`; NCCL crashes
/// if an event starts on a null one.
pub type Callback = unsafe extern "C" fn(
    event: *mut *mut c_void,
    action: Action,
    phandle: *mut c_void,
    plugin_id: i64,
    data: *mut c_void,
) -> NcclResult;

/// What a call of the [`Callback`] does to its event.
pub type Action = c_int;
pub const START: Action = 0;
pub const STOP: Action = 1;
pub const UPDATE: Action = 2;
pub const UPDATE_AND_STOP: Action = 3;
