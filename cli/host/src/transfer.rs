//! The data path. Nothing here allocates. The `unsafe` calls share the contract of [`Table`]'s.
#![allow(clippy::missing_safety_doc)]

use std::ffi::c_int;
use std::ptr::{self, null_mut};

use arrayvec::ArrayVec;
use nccl_net_sys::OPTIONAL_RECV_COMPLETION;
use nccl_net_sys::slot::Ptr;

use crate::table::{POISON, POISON_PTR, call, narrow, slot};
use crate::{Error, Result, Span, Table};

/// The most buffers that one receive can name: twice what plugins offer, to test their refusal.
pub const MAX_GROUP: usize = 16;

const POISON_INT: c_int = c_int::from_ne_bytes([POISON; 4]);
const HINT: Ptr = ptr::without_provenance_mut(OPTIONAL_RECV_COMPLETION);

/// One field of each span, as the C array that the table takes.
#[inline]
fn column<T>(spans: &[Span], field: impl Fn(&Span) -> T) -> ArrayVec<T, MAX_GROUP> {
    spans.iter().map(field).collect()
}

#[inline]
fn int_sizes(spans: &[Span]) -> Result<ArrayVec<c_int, MAX_GROUP>> {
    spans.iter().map(|span| narrow(span.len)).collect()
}

#[inline]
fn group_size(spans: &[Span]) -> Result<c_int> {
    if spans.len() > MAX_GROUP {
        Err(Error::TooLarge(spans.len()))
    } else {
        narrow(spans.len())
    }
}

impl Table {
    /// `None` means "call again".
    #[inline]
    pub unsafe fn isend(&self, comm: Ptr, span: Span) -> Result<Option<Request<'_>>> {
        let Span {
            data,
            len,
            tag,
            mhandle,
            phandle,
            ..
        } = span;
        let mut request = POISON_PTR;
        match self {
            slot!(isend in NetV6 NetV7 NetV8) => {
                call!(
                    "isend",
                    isend(comm, data, narrow(len)?, tag, mhandle, &mut request)
                )
            }
            slot!(isend in NetV9) => {
                call!("isend", isend(comm, data, len, tag, mhandle, &mut request))
            }
            slot!(isend in NetV10 NetV11 NetV12) => {
                call!(
                    "isend",
                    isend(comm, data, len, tag, mhandle, phandle, &mut request)
                )
            }
        }?;
        Request::new(self, request, 1)
    }

    /// `None` means "call again". Versions before v9 never see the `optional` completion hint.
    #[inline]
    pub unsafe fn irecv(
        &self,
        comm: Ptr,
        spans: &[Span],
        optional: bool,
    ) -> Result<Option<Request<'_>>> {
        let n = group_size(spans)?;
        let mut data = column(spans, |span| span.data);
        let mut sizes = column(spans, |span| span.len);
        let mut tags = column(spans, |span| span.tag);
        let mut mhandles = column(spans, |span| span.mhandle);
        let (data, sizes) = (data.as_mut_ptr(), sizes.as_mut_ptr());
        let (tags, mhandles) = (tags.as_mut_ptr(), mhandles.as_mut_ptr());
        let mut request = if optional { HINT } else { POISON_PTR };
        match self {
            slot!(irecv in NetV6 NetV7 NetV8) => {
                let mut sizes = int_sizes(spans)?;
                request = POISON_PTR;
                call!(
                    "irecv",
                    irecv(
                        comm,
                        n,
                        data,
                        sizes.as_mut_ptr(),
                        tags,
                        mhandles,
                        &mut request
                    )
                )
            }
            slot!(irecv in NetV9) => {
                call!(
                    "irecv",
                    irecv(comm, n, data, sizes, tags, mhandles, &mut request)
                )
            }
            slot!(irecv in NetV10 NetV11 NetV12) => {
                let mut phandles = column(spans, |span| span.phandle);
                let phandles = phandles.as_mut_ptr();
                call!(
                    "irecv",
                    irecv(comm, n, data, sizes, tags, mhandles, phandles, &mut request)
                )
            }
        }?;
        Request::new(self, request, spans.len())
    }

    /// `None` means that the flush has already finished.
    pub unsafe fn iflush(&self, comm: Ptr, spans: &[Span]) -> Result<Option<Request<'_>>> {
        let (slot!(iflush)) = self;
        let n = group_size(spans)?;
        let mut data = column(spans, |span| span.data);
        let mut sizes = int_sizes(spans)?;
        let mut mhandles = column(spans, |span| span.mhandle);
        let (data, sizes, mhandles) =
            (data.as_mut_ptr(), sizes.as_mut_ptr(), mhandles.as_mut_ptr());
        let mut request = POISON_PTR;
        call!(
            "iflush",
            iflush(comm, n, data, sizes, mhandles, &mut request)
        )?;
        Request::new(self, request, 0)
    }

    /// Whether `request` is done. `sizes` may be null.
    #[inline]
    pub unsafe fn test(&self, request: Ptr, sizes: *mut c_int) -> Result<bool> {
        let (slot!(test)) = self;
        let mut done = POISON_INT;
        call!("test", test(request, &mut done, sizes))?;
        if done == POISON_INT {
            Err(Error::Unwritten("*done"))
        } else {
            Ok(done != 0)
        }
    }
}

/// A transfer in flight on the comm that it borrows. Dropping it abandons it, as an abort does.
#[derive(Debug)]
pub struct Request<'comm> {
    table: &'comm Table,
    /// Null once done, since the plugin may then reuse it.
    raw: Ptr,
    buffers: usize,
    sizes: [c_int; MAX_GROUP],
}

// SAFETY: NCCL lets any one thread test a request, and testing takes `&mut self`.
unsafe impl Send for Request<'_> {}

impl<'comm> Request<'comm> {
    #[inline]
    fn new(table: &'comm Table, raw: Ptr, buffers: usize) -> Result<Option<Self>> {
        if raw == POISON_PTR || raw == HINT {
            return Err(Error::Unwritten("*request"));
        }
        Ok((!raw.is_null()).then_some(Self {
            table,
            raw,
            buffers,
            sizes: [POISON_INT; MAX_GROUP],
        }))
    }

    /// Whether the transfer is done. Once it is, the plugin is not asked again.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let sizes = if self.buffers == 0 {
            null_mut()
        } else {
            self.sizes.as_mut_ptr()
        };
        // SAFETY: the request is in flight, its comm is open, and `sizes` has room for its group.
        if !self.raw.is_null() && unsafe { self.table.test(self.raw, sizes) }? {
            self.raw = null_mut();
        }
        Ok(self.raw.is_null())
    }

    /// The bytes moved for each buffer; negative until the plugin reports them.
    #[inline]
    pub fn sizes(&self) -> &[c_int] {
        &self.sizes[..self.buffers]
    }

    pub fn raw(&self) -> Ptr {
        self.raw
    }
}
