//! Reports requests to NCCL's profiler, as children of its proxy steps.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use nccl_net_sys::profiler::{Callback, START, STOP};
use ofi_tracing_events::Range;

/// `NCCL_PROFILER_NET_TYPE_SOCK`, version 1. Profilers ignore a type that they do not know,
/// and the only other one describes a queue pair.
const SOCKET_V1: i64 = (2 << 16) | 1;
/// `ncclProfileSocket`.
const SOCKET_EVENT: u8 = 1;

/// `ncclProfilerNetSockDescr_v1_t`.
#[repr(C)]
struct Description {
    kind: u8,
    socket: Socket,
}

#[repr(C)]
struct Socket {
    fd: c_int,
    /// 0 sends and 1 receives.
    op: c_int,
    length: usize,
}

/// Holds a [`Callback`], or null.
#[derive(Default)]
pub(crate) struct Profiler(AtomicPtr<c_void>);

/// The profiler's handle for a started event.
pub(crate) struct ProfilerEvent(NonNull<c_void>);

// SAFETY: the handle is opaque, and NCCL's own transports stop events on their worker threads.
unsafe impl Send for ProfilerEvent {}

impl Profiler {
    pub fn set(&self, callback: Callback) {
        self.0.store(callback as *mut c_void, Ordering::Relaxed);
    }

    pub fn clear(&self) {
        self.0.store(ptr::null_mut(), Ordering::Relaxed);
    }

    #[inline]
    fn callback(&self) -> Option<Callback> {
        // SAFETY: only `set` and `clear` store here.
        unsafe { mem::transmute::<*mut c_void, Option<Callback>>(self.0.load(Ordering::Relaxed)) }
    }

    /// `None` unless a profiler is loaded and wants the event. Its failures are not ours.
    #[inline]
    pub fn start(&self, range: Range, bytes: u32, phandle: usize) -> Option<ProfilerEvent> {
        let callback = self.callback().filter(|_| phandle != 0)?;
        let mut description = Description {
            kind: SOCKET_EVENT,
            socket: Socket {
                fd: -1,
                op: c_int::from(range == Range::Recv),
                length: bytes as usize,
            },
        };
        let (mut event, data) = (ptr::null_mut(), (&raw mut description).cast());
        // SAFETY: `phandle` came from NCCL with this request, and `data` matches the id.
        let _ = unsafe { callback(&mut event, START, phandle as *mut c_void, SOCKET_V1, data) };
        NonNull::new(event).map(ProfilerEvent)
    }

    pub fn stop(&self, event: Option<ProfilerEvent>) {
        if let (Some(event), Some(callback)) = (event, self.callback()) {
            let null = ptr::null_mut();
            // SAFETY: the event was started, and is consumed here. NCCL reads nothing else.
            let _ = unsafe { callback(&mut event.0.as_ptr(), STOP, null, 0, null) };
        }
    }
}
