//! libfabric's C types and constants, and a loader that spans releases 1.17 to 2.6.
//!
//! Nothing is linked: [`Library`] finds the few exported functions at run time, and every other
//! call goes through an object's operation table.
//!
//! # What may be touched
//!
//! The types are those of 1.22, while [`Library`] binds the `fi_info` functions of ABI 1.3.
//!
//! - `fi_domain_attr` ends at `tclass` in that ABI. Never read or write `max_ep_auth_key`, and
//!   never copy or borrow the struct whole: 1.17 allocates it shorter.
//! - Every field of `fi_info`, `fi_ep_attr`, `fi_tx_attr`, `fi_rx_attr`, `fi_fabric_attr` and
//!   `fid_nic` is in that ABI.
//! - Allocate hints with `dupinfo(null)`. `freeinfo` passes their strings to `free`.
//! - An operation table holds only as many bytes as its `size` field says.
//! - Pass [`PaddedMrAttr`] and [`PaddedCqErrEntry`] in place of the bare structs.

#[allow(
    non_camel_case_types,
    non_upper_case_globals,
    unsafe_op_in_unsafe_fn,
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks
)]
mod bindings;
mod library;
mod padded;

pub use bindings::*;
pub use libc::iovec;
pub use library::{Library, LoadError};
pub use padded::{PaddedCqErrEntry, PaddedMrAttr};

pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

/// Packs an API version, as the `FI_VERSION` macro does.
pub const fn fi_version(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}

/// Splits an API version into its major and minor numbers.
pub const fn fi_version_parts(version: u32) -> (u32, u32) {
    (version >> 16, version & 0xffff)
}
