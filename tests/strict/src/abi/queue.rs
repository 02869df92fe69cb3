//! Completion queues.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;

use libfabric_sys::*;

use super::control::hand_over;
use super::object::{Handle, new_fid, operations};
use crate::Outcome;
use crate::model::completions::Queue;
use crate::model::domain::Domain;

/// Fruitless reads between yields. Tests run more spinning processes than there are cores.
const SPINS: u32 = 16;

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    let public = fid_cq {
        fid: new_fid(FI_CLASS_CQ, context, operations!(fi_ops { close: close })),
        ops: operations!(fi_ops_cq {
            read: read,
            readerr: readerr,
            strerror: strerror
        }),
    };
    // SAFETY: the domain is ours, and fi_cq_open takes valid attributes.
    let (parent, attr) = unsafe { (Handle::of(domain), *attr) };
    let open = || {
        let entry_size = match (attr.wait_obj, attr.format) {
            (FI_WAIT_NONE, FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT) => size_of::<fi_cq_entry>(),
            (FI_WAIT_NONE, FI_CQ_FORMAT_MSG) => size_of::<fi_cq_msg_entry>(),
            (FI_WAIT_NONE, FI_CQ_FORMAT_DATA) => size_of::<fi_cq_data_entry>(),
            (FI_WAIT_NONE, FI_CQ_FORMAT_TAGGED) => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(FI_ENOSYS),
        };
        let (id, threading) = parent.call(|domain, _| {
            (
                domain.open_queue(entry_size, attr.size),
                domain.resources.profile.threading,
            )
        });
        let handle = parent.child(id);
        if threading == FI_THREAD_COMPLETION {
            handle.in_call.get_or_init(Arc::default);
        }
        Ok(handle.publish(public))
    };
    // SAFETY: fi_cq_open passes a place for the result.
    unsafe { hand_over(out, "cq_open", open) }
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    // SAFETY: `open` published this.
    unsafe { Handle::close::<fid_cq>(queue, Domain::close_bindable) }
}

unsafe extern "C" fn read(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: the queue is ours.
    let handle = unsafe { Handle::of(queue) };
    handle.alone(|| {
        let mut domain = handle.domain.lock().unwrap();
        let moved = domain.poll(handle.id);
        // SAFETY: the caller has room for `count` entries of the queue's format.
        let outcome = unsafe { copy_out(domain.resources.queue(handle.id), entries.cast(), count) };
        drop(domain);
        if !moved && outcome == Err(FI_EAGAIN) {
            idle();
        }
        outcome.map_or_else(|errno| -errno as isize, |count| count as isize)
    })
}

/// # Safety
/// `entries` has room for `count` entries of the queue's format.
unsafe fn copy_out(queue: &mut Queue, entries: *mut u8, count: usize) -> Outcome<usize> {
    for index in 0..count {
        match queue.pop() {
            // SAFETY: every format is a prefix of the error entry.
            Ok(entry) => unsafe {
                entries
                    .add(index * queue.entry_size)
                    .copy_from((&raw const entry).cast(), queue.entry_size)
            },
            Err(errno) if index == 0 => return Err(errno),
            Err(_) => return Ok(index),
        }
    }
    Ok(count)
}

fn idle() {
    thread_local!(static READS: Cell<u32> = const { Cell::new(0) });
    READS.set((READS.get() + 1) % SPINS);
    if READS.get() == 0 {
        std::thread::yield_now();
    }
}

unsafe extern "C" fn readerr(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the queue is ours.
    let popped =
        unsafe { Handle::of(queue) }.call(|domain, id| domain.resources.queue(id).pop_error());
    popped.map_or_else(
        |errno| -errno as isize,
        |entry| {
            // SAFETY: the entry has these bytes in every version; `src_addr` came with 1.20.
            unsafe {
                out.cast::<u8>().copy_from(
                    (&raw const entry).cast(),
                    offset_of!(fi_cq_err_entry, src_addr),
                )
            };
            1
        },
    )
}

unsafe extern "C" fn strerror(
    _queue: *mut fid_cq,
    errno: c_int,
    _data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let text: &CStr = match errno {
        FI_ETRUNC | FI_EMSGSIZE => c"the message is longer than its receive",
        FI_ECANCELED => c"the operation was cancelled",
        FI_EHOSTUNREACH | FI_ECONNABORTED | FI_ENOTCONN => c"the peer cannot be reached",
        _ => c"the operation was refused or lost",
    };
    if buffer.is_null() || len == 0 {
        return text.as_ptr();
    }
    // SAFETY: the caller's buffer has `len` bytes.
    unsafe { libc::snprintf(buffer, len, c"%s".as_ptr(), text.as_ptr()) };
    buffer
}
