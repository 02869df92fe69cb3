//! The 128 bytes that NCCL carries from a listener to the rank that connects to it.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{VERSION, decode_addresses, encode_addresses};
use crate::{Address, ListenerId};

pub const HANDLE_SIZE: usize = 128;
const MAGIC: [u8; 4] = *b"ofiN";
const CHECKED: usize = HANDLE_SIZE - size_of::<u32>();

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub profile: u16,
    /// Names the listening node, which refuses whoever cannot show it.
    pub token: u64,
    pub listener: ListenerId,
    pub pid: u32,
    /// The first rails, as many as fit. The rest follow in `Hello`.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandleError {
    #[error("the peer's handle is all zeros: its listen failed or never ran")]
    Zeroed,
    #[error(
        "the peer's handle comes from another network plugin; give every rank the same NCCL_NET_PLUGIN"
    )]
    OtherPlugin,
    #[error(
        "the peer speaks wire version {0} and this rank version {VERSION}; install the same release on every host"
    )]
    OtherVersion(u16),
    #[error("the peer's handle is cut short or damaged")]
    Damaged,
}

/// `magic` and `version` keep their place in every version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    magic: [u8; 4],
    version: u16,
    profile: u16,
    token: u64,
    listener: ListenerId,
    pid: u32,
    addresses: [u8; 100],
    checksum: u32,
}

impl Handle {
    pub fn encode(&self) -> [u8; HANDLE_SIZE] {
        let mut layout = Layout {
            magic: MAGIC,
            version: VERSION,
            profile: self.profile,
            token: self.token,
            listener: self.listener,
            pid: self.pid,
            addresses: [0; _],
            checksum: 0,
        };
        let addresses = encode_addresses(&self.addresses, layout.addresses.len());
        layout.addresses[..addresses.len()].copy_from_slice(&addresses);
        layout.checksum = crc32fast::hash(&layout.as_bytes()[..CHECKED]);
        zerocopy::transmute!(layout)
    }

    pub fn decode(bytes: &[u8; HANDLE_SIZE]) -> Result<Self, HandleError> {
        let layout: Layout = zerocopy::transmute!(*bytes);
        if *bytes == [0; HANDLE_SIZE] {
            return Err(HandleError::Zeroed);
        }
        if layout.magic != MAGIC {
            return Err(HandleError::OtherPlugin);
        }
        if layout.version != VERSION && layout.version != 0 {
            return Err(HandleError::OtherVersion(layout.version));
        }
        if layout.checksum != crc32fast::hash(&bytes[..CHECKED]) {
            return Err(HandleError::Damaged);
        }
        Ok(Self {
            profile: layout.profile,
            token: layout.token,
            listener: layout.listener,
            pid: layout.pid,
            addresses: decode_addresses(&layout.addresses).ok_or(HandleError::Damaged)?,
        })
    }
}
