use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::{io, slice};

use memmap2::{MmapMut, MmapRaw};
use nccl_net_sys::slot::Ptr;

/// Zeroed host memory on pages of its own. Clones share it; the last one unmaps it.
///
/// The plugin reads and writes it too: touch only bytes that no transfer in flight covers.
#[derive(Clone, Debug)]
pub struct Buffer(Arc<MmapRaw>);

impl Buffer {
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self(Arc::new(MmapMut::map_anon(len)?.into())))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// # Safety
    ///
    /// Nothing else may touch `range` while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [u8] {
        let start = locate(self.as_ptr().cast(), self.len(), &range);
        // SAFETY: `locate` checked the bounds, and the caller promises sole access.
        unsafe { slice::from_raw_parts_mut(start.cast(), range.len()) }
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: the slice does not outlive the copy.
        unsafe { self.slice(range) }.to_vec()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the slice does not outlive the copy.
        unsafe { self.slice(offset..offset + bytes.len()) }.copy_from_slice(bytes);
    }

    pub fn fill(&self, byte: u8) {
        // SAFETY: the slice does not outlive the call.
        unsafe { self.slice(0..self.len()) }.fill(byte);
    }
}

/// Where `range` starts within the `len` bytes at `base`. Panics if it does not fit.
#[inline]
pub(crate) fn locate(base: Ptr, len: usize, range: &Range<usize>) -> Ptr {
    assert!(
        range.start <= range.end && range.end <= len,
        "{range:?} is outside {len} bytes"
    );
    base.wrapping_byte_add(range.start)
}

/// One buffer of a transfer: registered bytes, a tag (0 unless set) and a profiler handle.
#[derive(Clone, Copy, Debug)]
pub struct Span<'region> {
    pub(crate) data: Ptr,
    pub(crate) len: usize,
    pub(crate) mhandle: Ptr,
    pub(crate) tag: c_int,
    pub(crate) phandle: Ptr,
    region: PhantomData<&'region ()>,
}

impl Span<'_> {
    /// No bytes, with a null pointer and a null handle.
    // SAFETY: an empty transfer touches neither.
    pub const EMPTY: Self = unsafe { Self::from_raw(null_mut(), 0, null_mut()) };

    /// # Safety
    ///
    /// The plugin must accept these for as long as a transfer uses them.
    pub const unsafe fn from_raw(data: Ptr, len: usize, mhandle: Ptr) -> Self {
        Self {
            data,
            len,
            mhandle,
            tag: 0,
            phandle: null_mut(),
            region: PhantomData,
        }
    }

    pub fn tag(self, tag: c_int) -> Self {
        Self { tag, ..self }
    }

    /// Sets the opaque value that the plugin hands to the profiler callback, from v10.
    pub fn phandle(self, phandle: Ptr) -> Self {
        Self { phandle, ..self }
    }
}
