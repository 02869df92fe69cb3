//! What the host looks like, and which of its NICs and cores to use. Plain data goes in and
//! comes out: nothing here calls libfabric or NCCL, logs, or changes the environment.
#![forbid(unsafe_code)]

mod device;
mod grouping;
pub mod interfaces;
mod pairing;
mod pci;
mod platform;
mod presence;
mod sysfs;
mod topology;
mod xml;

pub use device::{Device, MergeError, TooManyDevices, merge};
pub use interfaces::Interface;
pub use pairing::{pair, pair_with};
pub use pci::{BadBusId, BusId, gpus};
pub use platform::Platform;
pub use presence::Presence;
pub use topology::{Nic, Topology, Warning};

/// Equal in every process that runs this build.
fn stable_hash(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
