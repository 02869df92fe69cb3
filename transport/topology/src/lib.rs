//! What the host looks like, and which of its NICs and cores to use. Plain data goes in and
//! comes out: nothing here calls libfabric or NCCL, logs, or changes the environment.
#![forbid(unsafe_code)]

pub mod interfaces;
mod pairing;
mod presence;
mod sysfs;

pub use interfaces::Interface;
pub use pairing::{pair, pair_with};
pub use presence::Presence;
