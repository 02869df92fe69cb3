//! What every object handed to C has in common.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock};

use libfabric_sys::*;

use crate::Outcome;
use crate::model::Id;
use crate::model::domain::Domain;
use crate::rules::Rule;

/// A struct that C keeps a pointer to for good.
pub struct Table<T>(*mut T);

// SAFETY: Rust never touches the struct again.
unsafe impl<T> Send for Table<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Table<T> {}

impl<T> Table<T> {
    pub fn leak(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)))
    }

    /// Sets an operation table's size, and makes each empty entry report its use.
    ///
    /// # Safety
    /// `T` is a `usize` followed by optional function pointers.
    pub unsafe fn of_operations(operations: T) -> Self {
        extern "C" fn missing() -> isize {
            -Rule::Api.broken(
                FI_ENOSYS,
                format_args!("a call was made that this provider does not implement"),
            ) as isize
        }
        let table = Self::leak(operations);
        // SAFETY: the caller vouches for the layout. C callers clean up their own arguments.
        let words = unsafe {
            std::slice::from_raw_parts_mut(
                table.0.cast::<usize>(),
                size_of::<T>() / size_of::<usize>(),
            )
        };
        words[0] = size_of::<T>();
        words
            .iter_mut()
            .filter(|word| **word == 0)
            .for_each(|word| *word = missing as *const () as usize);
        table
    }

    pub fn get(&self) -> *mut T {
        self.0
    }
}

/// A pointer to an operation table that has these entries, made once.
macro_rules! operations {
    ($table:ident { $($entry:ident: $function:expr),* $(,)? }) => {{
        use {std::sync::LazyLock, $crate::abi::object::Table};
        static TABLE: LazyLock<Table<$table>> = LazyLock::new(|| {
            let operations = $table { $($entry: Some($function),)* ..Default::default() };
            // SAFETY: libfabric's operation tables all have that layout.
            unsafe { Table::of_operations(operations) }
        });
        TABLE.get()
    }};
}
pub(super) use operations;

pub fn status(outcome: Outcome) -> c_int {
    outcome.map_or_else(|errno| -errno, |()| 0)
}

pub fn new_fid(class: c_int, context: *mut c_void, ops: *mut fi_ops) -> fid {
    fid {
        fclass: class as usize,
        context,
        ops,
    }
}

/// Our part of a domain or of one of its objects.
#[derive(Clone)]
pub struct Handle {
    pub domain: Arc<Mutex<Domain>>,
    pub id: Id,
    /// Raised during a call, and shared by the objects whose calls the caller must serialise.
    pub in_call: OnceLock<Arc<AtomicBool>>,
}

/// The handle comes first, so that it is found the same way from any kind of `fid`.
#[repr(C)]
struct Object<F> {
    handle: Handle,
    public: F,
}

impl Handle {
    pub fn child(&self, id: Id) -> Self {
        Self { id, ..self.clone() }
    }

    pub fn publish<F>(self, public: F) -> *mut F {
        let object = Box::into_raw(Box::new(Object {
            handle: self,
            public,
        }));
        object.wrapping_byte_add(size_of::<Self>()).cast()
    }

    /// # Safety
    /// `public` came from `publish`, and stays open while the result is used.
    pub unsafe fn of<'a, F>(public: *mut F) -> &'a Self {
        // SAFETY: `publish` put the handle just before it.
        unsafe { &*public.cast::<Self>().sub(1) }
    }

    /// Runs `release`, and frees the object if that succeeds.
    ///
    /// # Safety
    /// `public` came from `publish::<F>`, and is open.
    pub unsafe fn close<F>(
        public: *mut fid,
        release: impl FnOnce(&mut Domain, Id) -> Outcome,
    ) -> c_int {
        // SAFETY: the caller vouches for it.
        let released = unsafe { Self::of(public) }.call(release);
        if released.is_ok() {
            // SAFETY: this is the box that `publish` made, and C may not use it after a close.
            drop(unsafe { Box::from_raw(public.cast::<Self>().sub(1).cast::<Object<F>>()) });
        }
        status(released)
    }

    pub fn call<T>(&self, work: impl FnOnce(&mut Domain, Id) -> T) -> T {
        self.alone(|| work(&mut self.domain.lock().unwrap(), self.id))
    }

    /// Runs one call, and reports another that overlaps it against the threading model.
    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(in_call) = self.in_call.get() else {
            return work();
        };
        if in_call.swap(true, Acquire) {
            Rule::Threading.broken(
                FI_EBUSY,
                format_args!("two threads are in calls that must be serialised"),
            );
            return work();
        }
        let result = work();
        in_call.store(false, Release);
        result
    }
}
