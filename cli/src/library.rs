//! Finds the plugin library to load.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

/// As Cargo builds it, and as packages install it.
const NAMES: [&str; 2] = ["libnccl_net_ofi.so", "libnccl-net-ofi.so"];

/// The library that the user `named`, or else the one that came with this executable.
pub fn find(named: Option<&Path>) -> Result<PathBuf> {
    match named {
        // `dlopen` would not look for a bare name in the current directory.
        Some(path) if path.exists() => Ok(path::absolute(path)?),
        Some(name) => Ok(name.into()),
        None => {
            let beside = std::env::current_exe()?.with_file_name("");
            let prefix = beside.parent().unwrap_or(&beside);
            let folders = [beside.clone(), prefix.join("lib/ofi-nccl")];
            let mut candidates = folders
                .iter()
                .flat_map(|folder| NAMES.map(|name| folder.join(name)));
            candidates.find(|path| path.exists()).with_context(|| {
                format!(
                    "no {} in {} or its ../lib/ofi-nccl; build it, or name a library with --plugin",
                    NAMES.join(" or "),
                    beside.display()
                )
            })
        }
    }
}
