//! Reading sysfs, where any attribute may be missing or refuse to be read.

use std::{
    fs,
    path::{Path, PathBuf},
};

pub fn read(dir: &Path, attribute: &str) -> Option<String> {
    let text = fs::read_to_string(dir.join(attribute)).ok()?;
    Some(text.trim().to_owned())
}

/// The paths in a directory, sorted.
pub fn list(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Reads `0x10de`, or a GUID's `0123:4567:89ab:cdef`.
pub fn read_hex(dir: &Path, attribute: &str) -> Option<u64> {
    let digits = read(dir, attribute)?.replace(':', "");
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
}
