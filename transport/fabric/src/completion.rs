use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::rc::Rc;

use libfabric_sys::*;

use crate::error::{Error, Result, check};
use crate::fid::Fid;
use crate::{Context, Domain};

pub struct CompletionQueue {
    pub(crate) fid: Fid<fid_cq>,
    pub(crate) domain: Rc<Domain>,
}

#[repr(transparent)]
pub struct Completion(fi_cq_data_entry);

impl Completion {
    /// The immediate of a write that a peer made.
    #[inline]
    pub fn immediate(&self) -> Option<u64> {
        (self.0.flags & FI_REMOTE_WRITE != 0).then_some(self.0.data)
    }

    #[inline]
    pub fn context(&self) -> Option<Context> {
        Context::new(self.0.op_context)
    }

    /// Only a receive has one.
    #[inline]
    pub fn received_len(&self) -> usize {
        self.0.len
    }
}

/// An operation that failed.
pub struct Failure {
    /// `None` for an inject or a peer's write.
    pub context: Option<Context>,
    pub error: Error,
    /// The provider's own account, where it has more to say.
    pub detail: String,
}

pub enum Read<'a> {
    Completions(&'a [Completion]),
    Failure(Failure),
}

impl CompletionQueue {
    pub fn open(domain: &Rc<Domain>, size: usize, waitable: bool) -> Result<Rc<Self>> {
        let wait_obj = if waitable { FI_WAIT_FD } else { FI_WAIT_NONE };
        let mut attr = fi_cq_attr {
            size,
            format: FI_CQ_FORMAT_DATA,
            wait_obj,
            ..Default::default()
        };
        let parent = domain.fid.ptr();
        // SAFETY: the domain is open.
        let fid = Fid::open("fi_cq_open", |out| unsafe {
            call!(parent => ops.cq_open(parent, &mut attr, out, ptr::null_mut()))
        })?;
        Ok(Rc::new(Self {
            fid,
            domain: domain.clone(),
        }))
    }

    /// Drives progress, and takes what is at the head of the queue.
    #[inline]
    pub fn read<'a>(&self, room: &'a mut [MaybeUninit<Completion>]) -> Result<Read<'a>> {
        let queue = self.fid.ptr();
        // SAFETY: `room` has space for that many entries of the queue's format.
        let result =
            unsafe { call!(queue => ops.read(queue, room.as_mut_ptr().cast(), room.len())) };
        match check("fi_cq_read", result) {
            // SAFETY: the provider has filled `count` entries.
            Ok(count) => Ok(Read::Completions(unsafe {
                std::slice::from_raw_parts(room.as_ptr().cast(), count)
            })),
            Err(Error {
                code: libc::EAGAIN, ..
            }) => Ok(Read::Completions(&[])),
            Err(Error {
                code: FI_EAVAIL, ..
            }) => self.read_failure().map(Read::Failure),
            Err(error) => Err(error),
        }
    }

    #[cold]
    fn read_failure(&self) -> Result<Failure> {
        let queue = self.fid.ptr();
        let mut padded = PaddedCqErrEntry::default();
        // SAFETY: the entry is zeroed, and as large as any release writes.
        check("fi_cq_readerr", unsafe {
            call!(queue => ops.readerr(queue, padded.as_mut_ptr(), 0))
        })?;
        let entry = padded.entry;
        let mut room = [0; 256];
        // SAFETY: `err_data` lasts until the next read; the result is null, or a C string in `room` or the provider.
        let detail = unsafe {
            let text = call!(queue => ops.strerror(queue, entry.prov_errno, entry.err_data, room.as_mut_ptr(), room.len() - 1));
            text.as_ref().map(|_| CStr::from_ptr(text))
        };
        Ok(Failure {
            context: Context::new(entry.op_context).filter(|_| entry.flags & FI_REMOTE_WRITE == 0),
            error: Error {
                call: "completion",
                code: entry.err.abs(),
            },
            detail: detail
                .filter(|_| entry.prov_errno != 0)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        })
    }

    pub fn wait_fd(&self) -> Result<RawFd> {
        self.fid.wait_fd()
    }

    pub fn may_wait(&self) -> bool {
        self.domain.fabric.may_wait(self.fid.fid())
    }
}
