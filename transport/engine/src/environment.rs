//! The one place that changes the process's environment.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// An empty variable counts as unset.
pub(crate) fn read(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// Sets those of the variables that the user has not.
///
/// `setenv` may free the array that another thread's `getenv` is reading, so a longer copy takes
/// its place and the old one is left as it is.
pub(crate) fn set_defaults<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let mut added = Vec::new();
    for (name, value) in variables
        .into_iter()
        .filter(|(name, _)| read(name).is_none())
    {
        tracing::info!("setting {name}={value}");
        added.extend(CString::new(format!("{name}={value}")).map(CString::into_raw));
    }
    if added.is_empty() {
        return;
    }
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let old = current.load(Ordering::Acquire);
    // SAFETY: it is null, or points to an array that a null entry ends.
    let entry = |index| (!old.is_null()).then(|| unsafe { *old.add(index) });
    let kept = (0..).map_while(|index| entry(index).filter(|entry| !entry.is_null()));
    // Ours go first, where `getenv` finds them before an empty one of the same name.
    let entries: Vec<_> = added
        .into_iter()
        .chain(kept)
        .chain([ptr::null_mut()])
        .collect();
    current.store(entries.leak().as_mut_ptr(), Ordering::Release);
}
