//! The data path. `S` is the type that a table's version uses for sizes.

use std::ffi::c_int;
use std::iter;
use std::ptr;

use nccl_net_sys::slot::{Out, Ptr};
use nccl_net_sys::{NcclResult, OPTIONAL_RECV_COMPLETION};
use ofi_transport::{Comm, MemoryHandle, Message, Request, Result};

use crate::boundary::{borrow, guard, guard_making};

pub trait Size: Copy + TryInto<usize> {
    /// A negative size becomes one that no buffer has.
    #[inline]
    fn bytes(self) -> usize {
        self.try_into().unwrap_or(usize::MAX)
    }
}

impl Size for c_int {}
impl Size for usize {}

/// # Safety
/// `memory` is null or one of our handles, unless the message is empty.
#[inline]
unsafe fn message<'a>(
    data: Ptr,
    size: impl Size,
    tag: c_int,
    memory: Ptr,
    profiled_as: Ptr,
) -> Message<'a> {
    let size = size.bytes();
    let memory = if size == 0 { ptr::null_mut() } else { memory };
    // SAFETY: the caller vouches for it.
    let memory = unsafe { memory.cast::<MemoryHandle>().as_ref() };
    Message {
        address: data.expose_provenance(),
        size,
        tag,
        memory,
        profiled_as: profiled_as.expose_provenance(),
    }
}

/// # Safety
/// `array` is null, or has more than `index` entries.
#[inline]
unsafe fn entry<T: Copy + Default>(array: *const T, index: usize) -> T {
    if array.is_null() {
        return T::default();
    }
    // SAFETY: the caller vouches for it.
    unsafe { array.add(index).read() }
}

/// # Safety
/// Each array is null or has `count` entries, which suit `message`.
#[inline]
unsafe fn group<'a, S: Size + Default>(
    count: c_int,
    data: *mut Ptr,
    sizes: *mut S,
    tags: *mut c_int,
    memory: *mut Ptr,
    profiled_as: *mut Ptr,
) -> impl ExactSizeIterator<Item = Message<'a>> {
    // SAFETY: the caller vouches for them.
    (0..count.max(0) as usize).map(move |i| unsafe {
        message(
            entry(data, i),
            entry(sizes, i),
            entry(tags, i),
            entry(memory, i),
            entry(profiled_as, i),
        )
    })
}

/// # Safety
/// `out` can be written.
#[inline(always)]
unsafe fn starting<'a>(
    call: &'static str,
    out: Out,
    start: impl FnOnce() -> Result<Option<&'a Request>>,
) -> NcclResult {
    // SAFETY: the caller vouches for it.
    unsafe { guard_making(call, out, || Ok(start()?.map(ptr::from_ref))) }
}

#[inline]
pub unsafe extern "C" fn isend<S: Size>(
    comm: Ptr,
    data: Ptr,
    size: S,
    tag: c_int,
    memory: Ptr,
    profiled_as: Ptr,
    out: Out,
) -> NcclResult {
    // SAFETY: the comm and the handle are ours, and NCCL passes room for the request.
    unsafe {
        starting("isend", out, || {
            send(comm, data, size.bytes(), tag, memory, profiled_as)
        })
    }
}

/// This and `receive` stay out of the guard, which would pass their arguments through memory.
///
/// # Safety
/// As for `borrow` and `message`.
#[inline(never)]
unsafe fn send<'a>(
    comm: Ptr,
    data: Ptr,
    size: usize,
    tag: c_int,
    memory: Ptr,
    profiled_as: Ptr,
) -> Result<Option<&'a Request>> {
    // SAFETY: the caller vouches for them.
    let (comm, message) = unsafe {
        (
            borrow::<Comm>(comm, "comm")?,
            message(data, size, tag, memory, profiled_as),
        )
    };
    comm.send(message)
}

#[inline]
pub unsafe extern "C" fn irecv<S: Size + Default>(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut S,
    tags: *mut c_int,
    memory: *mut Ptr,
    profiled_as: *mut Ptr,
    out: Out,
) -> NcclResult {
    // SAFETY: the comm and the handles are ours, the arrays have `count` entries, and the request
    // that arrives in `out` is compared but never followed.
    unsafe {
        let flagged = out.read().addr() == OPTIONAL_RECV_COMPLETION;
        let mut group = group(count, data, sizes, tags, memory, profiled_as);
        // The usual group is compiled apart, without its loops.
        if count == 1
            && let Some(only) = group.next()
        {
            starting("irecv", out, || receive(comm, iter::once(only), flagged))
        } else {
            starting("irecv", out, || receive(comm, group, flagged))
        }
    }
}

/// # Safety
/// As for `borrow`.
#[inline(never)]
unsafe fn receive<'a>(
    comm: Ptr,
    group: impl ExactSizeIterator<Item = Message<'a>>,
    flagged: bool,
) -> Result<Option<&'a Request>> {
    // SAFETY: the caller vouches for it.
    let comm = unsafe { borrow::<Comm>(comm, "comm") }?;
    comm.receive(group, flagged)
}

pub unsafe extern "C" fn iflush(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut c_int,
    memory: *mut Ptr,
    out: Out,
) -> NcclResult {
    // SAFETY: as in `irecv`.
    unsafe {
        starting("iflush", out, || {
            let group = group(count, data, sizes, ptr::null_mut(), memory, ptr::null_mut());
            borrow::<Comm>(comm, "comm")?.flush(group)
        })
    }
}

pub unsafe extern "C" fn test(request: Ptr, done: *mut c_int, sizes: *mut c_int) -> NcclResult {
    let mut finished = false;
    let report = |position: usize, size: u32| {
        if !sizes.is_null() {
            // SAFETY: `sizes` has an entry for each buffer of the request.
            unsafe { sizes.add(position).write(size as c_int) };
        }
    };
    let result = guard("test", || {
        // SAFETY: the request is ours, and its comm is open.
        let request = unsafe { borrow::<Request>(request, "request") }?;
        request.test(report).map(|is_done| finished = is_done)
    });
    // SAFETY: NCCL passes somewhere to store the answer.
    unsafe { done.write(finished.into()) };
    result
}
