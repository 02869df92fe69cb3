//! Structs that the caller allocates and that grow from release to release. A newer library may
//! copy them at its own size, so each is followed by zeroed room.

use crate::{fi_cq_err_entry, fi_mr_attr};

/// `fi_mr_attr` with room for `base_mr` and `sub_mr_cnt` (2.0), and for later growth.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PaddedMrAttr {
    pub attr: fi_mr_attr,
    room: [u64; 8],
}

impl PaddedMrAttr {
    /// A pointer that covers the padding too, which `&self.attr` would not.
    pub fn as_ptr(&self) -> *const fi_mr_attr {
        std::ptr::from_ref(self).cast()
    }
}

/// `fi_cq_err_entry`, which last grew in 1.20 (`src_addr`), with room for later growth.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PaddedCqErrEntry {
    pub entry: fi_cq_err_entry,
    room: [u64; 4],
}

impl PaddedCqErrEntry {
    /// A pointer that covers the padding too, which `&mut self.entry` would not.
    pub fn as_mut_ptr(&mut self) -> *mut fi_cq_err_entry {
        std::ptr::from_mut(self).cast()
    }
}
