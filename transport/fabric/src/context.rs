//! The memory that a provider may use for each posted operation, paired with what the operation is for.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::ptr::NonNull;

const CHUNK: usize = 64;

/// Stands for one operation from posting to completion.
#[derive(Clone, Copy)]
pub struct Context(NonNull<c_void>);

impl Context {
    #[inline]
    pub(crate) fn new(pointer: *mut c_void) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    pub(crate) fn ptr(self) -> *mut c_void {
        self.0.as_ptr()
    }
}

#[repr(C)]
struct Slot<T> {
    /// A `fi_context2`.
    provider: UnsafeCell<[usize; 8]>,
    work: Cell<Option<T>>,
}

/// Must outlive the endpoints that its contexts were posted to.
pub struct Contexts<T> {
    chunks: Vec<Vec<Slot<T>>>,
    free: Vec<Context>,
}

impl<T> Default for Contexts<T> {
    fn default() -> Self {
        Self {
            chunks: Vec::new(),
            free: Vec::new(),
        }
    }
}

impl<T: Copy> Contexts<T> {
    #[inline]
    pub fn acquire(&mut self, work: T) -> Context {
        let context = self.free.pop().unwrap_or_else(|| self.grow());
        // SAFETY: free contexts point to this pool's slots.
        unsafe { context.0.cast::<Slot<T>>().as_ref() }
            .work
            .set(Some(work));
        context
    }

    #[cold]
    fn grow(&mut self) -> Context {
        let chunk: Vec<_> = (0..CHUNK)
            .map(|_| Slot {
                provider: UnsafeCell::new([0; 8]),
                work: Cell::new(None),
            })
            .collect();
        self.free
            .extend(chunk.iter().map(|slot| Context(NonNull::from(slot).cast())));
        self.chunks.push(chunk);
        self.free.pop().expect("just added")
    }

    /// `None` if it was released already.
    ///
    /// # Safety
    /// `context` came from this pool.
    #[inline]
    pub unsafe fn release(&mut self, context: Context) -> Option<T> {
        // SAFETY: the caller vouches for it, and slots never move.
        let work = unsafe { context.0.cast::<Slot<T>>().as_ref() }
            .work
            .take()?;
        self.free.push(context);
        Some(work)
    }

    /// Releases the operations of an endpoint that has closed without completing them.
    pub fn release_where(&mut self, mut wanted: impl FnMut(T) -> bool) -> Vec<T> {
        let slots = self
            .chunks
            .iter()
            .flatten()
            .filter(|slot| slot.work.get().is_some_and(&mut wanted));
        slots
            .filter_map(|slot| {
                self.free.push(Context(NonNull::from(slot).cast()));
                slot.work.take()
            })
            .collect()
    }
}
