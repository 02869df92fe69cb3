use std::ffi::{CStr, c_char, c_int};

use nccl_net_sys::PropertiesV12;

use crate::table::POISON_PTR;
use crate::{Error, Result};

/// What a device reports, with its strings copied. The numbers are reached through `Deref`.
#[derive(Clone, Debug)]
pub struct Properties {
    pub name: String,
    pub pci_path: Option<String>,
    pub raw: PropertiesV12,
}

impl Properties {
    /// # Safety
    ///
    /// `raw` must come from a plugin that is still loaded.
    pub(crate) unsafe fn new(raw: PropertiesV12) -> Result<Self> {
        if [raw.name, raw.pci_path].contains(&POISON_PTR.cast_const().cast()) {
            return Err(Error::Unwritten("the device's name and pciPath"));
        }
        // SAFETY: the plugin wrote both, and must keep them valid.
        let (name, pci_path) = unsafe { (text(raw.name), text(raw.pci_path)) };
        Ok(Self {
            name: name.unwrap_or_default(),
            pci_path,
            raw,
        })
    }

    /// Whether `ptr_support` has the bit `kind`.
    pub fn supports(&self, kind: c_int) -> bool {
        self.raw.ptr_support & kind != 0
    }
}

impl std::ops::Deref for Properties {
    type Target = PropertiesV12;

    fn deref(&self) -> &PropertiesV12 {
        &self.raw
    }
}

/// # Safety
///
/// `string` must be null or a C string.
pub(crate) unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) })?;
    Some(string.to_string_lossy().into_owned())
}
