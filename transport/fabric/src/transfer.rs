//! Posting operations.
//!
//! # Safety
//!
//! For each `unsafe` function here: the local memory, its region and the context stay valid, and
//! the memory is left alone, until the operation completes or the endpoint is closed.
#![expect(clippy::missing_safety_doc, reason = "one contract, stated above")]

use std::ffi::c_void;
use std::ptr;

use libfabric_sys::*;

use crate::error::{Error, Result, check};
use crate::{Context, Endpoint, Region, SharedReceives};

/// Memory of this process.
#[derive(Clone, Copy)]
pub struct Local {
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
}

impl Local {
    #[inline]
    pub fn new(address: usize, len: usize, region: Option<&Region>) -> Self {
        Self {
            start: ptr::with_exposed_provenance_mut(address),
            len,
            descriptor: region.map_or(ptr::null_mut(), Region::descriptor),
        }
    }

    fn iov(self) -> iovec {
        iovec {
            iov_base: self.start,
            iov_len: self.len,
        }
    }
}

/// Memory of a peer.
#[derive(Clone, Copy)]
pub struct Remote {
    pub peer: fi_addr_t,
    pub address: u64,
    pub key: u64,
}

/// False if the provider has no room now.
pub type Posted = Result<bool>;

#[inline]
fn posted(call: &'static str, result: isize) -> Posted {
    match check(call, result) {
        Ok(_) => Ok(true),
        Err(Error {
            code: libc::EAGAIN, ..
        }) => Ok(false),
        Err(error) => Err(error),
    }
}

#[inline]
unsafe fn receive(ep: *mut fid_ep, into: Local, context: Context) -> Posted {
    // SAFETY: the module's contract.
    posted("fi_recv", unsafe {
        call!(ep => msg.recv(ep, into.start, into.len, into.descriptor, FI_ADDR_UNSPEC, context.ptr()))
    })
}

impl SharedReceives {
    #[inline]
    pub unsafe fn receive(&self, into: Local, context: Context) -> Posted {
        // SAFETY: the module's contract.
        unsafe { receive(self.fid.ptr(), into, context) }
    }
}

impl Endpoint {
    #[inline]
    pub unsafe fn receive(&self, into: Local, context: Context) -> Posted {
        // SAFETY: the module's contract.
        unsafe { receive(self.fid.ptr(), into, context) }
    }

    /// Sends a copy, with no completion.
    #[inline]
    pub fn inject(&self, bytes: &[u8], to: fi_addr_t) -> Posted {
        let ep = self.fid.ptr();
        // SAFETY: the provider is done with the bytes when the call returns.
        posted("fi_inject", unsafe {
            call!(ep => msg.inject(ep, bytes.as_ptr().cast(), bytes.len(), to))
        })
    }

    #[inline]
    pub unsafe fn send(&self, from: Local, to: fi_addr_t, context: Context) -> Posted {
        let ep = self.fid.ptr();
        // SAFETY: the module's contract.
        posted("fi_send", unsafe {
            call!(ep => msg.send(ep, from.start, from.len, from.descriptor, to, context.ptr()))
        })
    }

    pub unsafe fn send_tagged(
        &self,
        mut from: Local,
        to: fi_addr_t,
        tag: u64,
        flags: u64,
        context: Context,
    ) -> Posted {
        let (ep, iov) = (self.fid.ptr(), from.iov());
        let message = fi_msg_tagged {
            msg_iov: &iov,
            desc: &mut from.descriptor,
            iov_count: 1,
            addr: to,
            tag,
            ignore: 0,
            context: context.ptr(),
            data: 0,
        };
        // SAFETY: the module's contract; the provider copies the message.
        posted("fi_tsendmsg", unsafe {
            call!(ep => tagged.sendmsg(ep, &message, flags | FI_COMPLETION))
        })
    }

    pub unsafe fn receive_tagged(&self, into: Local, tag: u64, context: Context) -> Posted {
        let ep = self.fid.ptr();
        // SAFETY: the module's contract.
        posted("fi_trecv", unsafe {
            call!(ep => tagged.recv(ep, into.start, into.len, into.descriptor, FI_ADDR_UNSPEC, tag, 0, context.ptr()))
        })
    }

    /// `data` counts only with `FI_REMOTE_CQ_DATA` among the flags.
    #[inline]
    pub unsafe fn write(
        &self,
        mut from: Local,
        to: Remote,
        data: u64,
        flags: u64,
        context: Context,
    ) -> Posted {
        let (ep, iov) = (self.fid.ptr(), from.iov());
        let target = fi_rma_iov {
            addr: to.address,
            len: from.len,
            key: to.key,
        };
        let message = fi_msg_rma {
            msg_iov: &iov,
            desc: &mut from.descriptor,
            iov_count: 1,
            addr: to.peer,
            rma_iov: &target,
            rma_iov_count: 1,
            context: context.ptr(),
            data,
        };
        // SAFETY: the module's contract; the provider copies the message.
        posted("fi_writemsg", unsafe {
            call!(ep => rma.writemsg(ep, &message, flags | FI_COMPLETION))
        })
    }

    pub unsafe fn read(&self, into: Local, from: Remote, context: Context) -> Posted {
        let ep = self.fid.ptr();
        // SAFETY: the module's contract.
        posted("fi_read", unsafe {
            call!(ep => rma.read(ep, into.start, into.len, into.descriptor, from.peer, from.address, from.key, context.ptr()))
        })
    }
}
