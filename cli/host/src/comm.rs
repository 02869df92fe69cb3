//! Owners of listeners, comms and registrations.

use std::ffi::c_int;
use std::ops::{Deref, Range};
use std::sync::Arc;

use nccl_net_sys::PTR_HOST;
use nccl_net_sys::slot::Ptr;

use crate::memory::locate;
use crate::{Buffer, Error, Plugin, Request, Result, Span, Table};

type Close = unsafe fn(&Table, Ptr) -> Result<()>;

/// A context, listener or comm, which is closed before the context that it was made in.
#[derive(Debug)]
pub(crate) struct Owned {
    pub raw: Ptr,
    close: Option<Close>,
    context: Option<Arc<Owned>>,
    pub plugin: Plugin,
}

// SAFETY: NCCL makes, uses and closes these objects on different threads.
unsafe impl Send for Owned {}
// SAFETY: NCCL overlaps calls on them too; the crate's documentation gives the one exception.
unsafe impl Sync for Owned {}

impl Owned {
    pub fn root(plugin: &Plugin, raw: Ptr) -> Arc<Self> {
        Arc::new(Self {
            raw,
            close: Some(Table::finalize),
            context: None,
            plugin: plugin.clone(),
        })
    }

    /// Takes charge of `raw`, unless it is null, within this object's context.
    pub fn child(self: &Arc<Self>, raw: Ptr, close: Close) -> Option<Arc<Self>> {
        (!raw.is_null()).then(|| {
            let context = Some(self.context.as_ref().unwrap_or(self).clone());
            Arc::new(Self {
                raw,
                close: Some(close),
                context,
                plugin: self.plugin.clone(),
            })
        })
    }

    #[inline]
    pub fn table(&self) -> &Table {
        self.plugin.table()
    }

    pub fn release(self: Arc<Self>, call: &'static str) -> Result<()> {
        Arc::into_inner(self).ok_or(Error::InUse(call))?.close()
    }

    fn into_raw(self: Arc<Self>) -> Ptr {
        let mut owned = Arc::into_inner(self).expect("the comm still has regions");
        owned.close = None;
        owned.raw
    }

    fn close(&mut self) -> Result<()> {
        // SAFETY: `close` is the call that matches `raw`, and is taken so that it runs once.
        self.close
            .take()
            .map_or(Ok(()), |close| unsafe { close(self.table(), self.raw) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

macro_rules! closes {
    ($type:ty, $call:literal, $($owned:tt).+) => {
        impl $type {
            pub fn raw(&self) -> Ptr {
                self.$($owned).+.raw
            }

            /// Closes now and reports the result. A comm's regions must be gone.
            pub fn close(self) -> Result<()> {
                self.$($owned).+.release($call)
            }

            /// Gives up ownership without closing. Panics if a comm still has regions.
            pub fn into_raw(self) -> Ptr {
                self.$($owned).+.into_raw()
            }
        }
    };
}

closes!(Listener, "closeListen", 0);
closes!(SendComm, "closeSend", 0.0);
closes!(RecvComm, "closeRecv", 0.0);

#[derive(Debug)]
pub struct Listener(pub(crate) Arc<Owned>);

impl Listener {
    /// `None` means "call again".
    pub fn accept(&self) -> Result<Option<RecvComm>> {
        // SAFETY: the listener is open.
        let raw = unsafe { self.0.table().accept(self.0.raw) }?;
        Ok(self
            .0
            .child(raw, Table::close_recv)
            .map(|owned| RecvComm(Comm(owned))))
    }
}

/// What both ends of a connection can do.
#[derive(Debug)]
pub struct Comm(pub(crate) Arc<Owned>);

impl Comm {
    /// Registers all of `buffer`, which then stays mapped until it is deregistered.
    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        // SAFETY: the region keeps the buffer.
        let mut region =
            unsafe { self.register_raw(buffer.as_ptr().cast(), buffer.len(), PTR_HOST) }?;
        region.buffer = Some(buffer.clone());
        Ok(region)
    }

    /// Registers memory of any `kind`.
    ///
    /// # Safety
    ///
    /// The memory must outlive the region.
    pub unsafe fn register_raw(&self, data: Ptr, len: usize, kind: c_int) -> Result<Region> {
        // SAFETY: the comm is open, and the caller vouches for the memory.
        let mhandle = unsafe { self.0.table().reg_mr(self.0.raw, data, len, kind) }?;
        Ok(self.region(data, len, mhandle))
    }

    /// # Safety
    ///
    /// The memory must outlive the region, and lie at `offset` in the DMA-BUF `fd`.
    pub unsafe fn register_dma_buf(
        &self,
        data: Ptr,
        len: usize,
        kind: c_int,
        offset: u64,
        fd: c_int,
    ) -> Result<Region> {
        // SAFETY: the comm is open, and the caller vouches for the memory.
        let mhandle = unsafe {
            self.0
                .table()
                .reg_mr_dma_buf(self.0.raw, data, len, kind, offset, fd)
        }?;
        Ok(self.region(data, len, mhandle))
    }

    fn region(&self, data: Ptr, len: usize, mhandle: Ptr) -> Region {
        Region {
            data,
            len,
            mhandle,
            buffer: None,
            comm: Some(self.0.clone()),
        }
    }
}

#[derive(Debug)]
pub struct SendComm(pub(crate) Comm);

impl SendComm {
    /// `None` means "call again".
    #[inline]
    pub fn isend(&self, span: Span) -> Result<Option<Request<'_>>> {
        // SAFETY: the comm is open, and the span's memory is deregistered before it is freed.
        unsafe { self.0.0.table().isend(self.raw(), span) }
    }
}

#[derive(Debug)]
pub struct RecvComm(Comm);

impl RecvComm {
    /// Posts one grouped receive. `None` means "call again".
    #[inline]
    pub fn irecv(&self, spans: &[Span]) -> Result<Option<Request<'_>>> {
        // SAFETY: the comm is open, and the spans' memory is deregistered before it is freed.
        unsafe { self.0.0.table().irecv(self.raw(), spans, false) }
    }

    /// As [`Self::irecv`], with the optional-completion hint that NCCL gives for LL and LL128.
    #[inline]
    pub fn irecv_optional(&self, spans: &[Span]) -> Result<Option<Request<'_>>> {
        // SAFETY: as for `irecv`.
        unsafe { self.0.0.table().irecv(self.raw(), spans, true) }
    }

    /// `None` means that the flush has already finished.
    pub fn iflush(&self, spans: &[Span]) -> Result<Option<Request<'_>>> {
        // SAFETY: as for `irecv`.
        unsafe { self.0.0.table().iflush(self.raw(), spans) }
    }
}

impl Deref for SendComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

impl Deref for RecvComm {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        &self.0
    }
}

/// Memory registered with a comm, which stays open until the region is gone.
#[derive(Debug)]
pub struct Region {
    data: Ptr,
    len: usize,
    mhandle: Ptr,
    buffer: Option<Buffer>,
    /// `None` once deregistered.
    comm: Option<Arc<Owned>>,
}

// SAFETY: NCCL registers on one thread and transfers on another.
unsafe impl Send for Region {}
// SAFETY: a shared region only hands out its addresses.
unsafe impl Sync for Region {}

impl Region {
    /// Panics if `range` is outside the region.
    #[inline]
    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        let data = locate(self.data, self.len, &range);
        // SAFETY: the bytes are inside this registration.
        unsafe { Span::from_raw(data, range.len(), self.mhandle) }
    }

    /// The whole region.
    #[inline]
    pub fn all(&self) -> Span<'_> {
        self.span(0..self.len)
    }

    /// The plugin's `mhandle`.
    pub fn raw(&self) -> Ptr {
        self.mhandle
    }

    /// Deregisters now, even with transfers in flight, and reports the result.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    /// Gives up ownership without deregistering. The memory is never unmapped.
    pub fn into_raw(mut self) -> Ptr {
        self.comm = None;
        std::mem::forget(self.buffer.take());
        self.mhandle
    }

    fn release(&mut self) -> Result<()> {
        let Some(comm) = self.comm.take() else {
            return Ok(());
        };
        // SAFETY: the comm is open, and is taken so that this runs once.
        unsafe { comm.table().dereg_mr(comm.raw, self.mhandle) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
