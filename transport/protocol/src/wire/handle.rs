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

#[cfg(test)]
mod tests {
    use super::*;

    fn handle(rails: u8, address_len: usize) -> Handle {
        Handle {
            profile: 3,
            token: 0x0123_4567_89ab_cdef,
            listener: ListenerId(9),
            pid: 4242,
            addresses: (1..=rails)
                .map(|rail| std::iter::repeat_n(rail, address_len).collect())
                .collect(),
        }
    }

    fn decode_changed(change: impl FnOnce(&mut [u8])) -> Result<Handle, HandleError> {
        let mut bytes = handle(2, 16).encode();
        change(&mut bytes);
        Handle::decode(&bytes)
    }

    #[test]
    fn a_handle_keeps_the_rails_that_fit() {
        assert_eq!(Handle::decode(&handle(8, 8).encode()), Ok(handle(8, 8)));
        assert_eq!(Handle::decode(&handle(8, 32).encode()), Ok(handle(3, 32)));
    }

    #[test]
    fn zeros_are_named() {
        assert_eq!(
            decode_changed(|bytes| bytes.fill(0)),
            Err(HandleError::Zeroed)
        );
    }

    #[test]
    fn another_plugin_is_named() {
        let socket_address = [2, 0, 0x9c, 0x40, 127, 0, 0, 1];
        let decoded = decode_changed(|bytes| bytes[..8].copy_from_slice(&socket_address));
        assert_eq!(decoded, Err(HandleError::OtherPlugin));
    }

    #[test]
    fn another_version_is_named_whatever_follows_it() {
        let decoded = decode_changed(|bytes| {
            bytes[4..6].copy_from_slice(&(VERSION + 1).to_le_bytes());
            bytes[6..].fill(0xaa);
        });
        assert_eq!(decoded, Err(HandleError::OtherVersion(VERSION + 1)));
    }

    #[test]
    fn a_short_changed_or_railless_handle_is_damaged() {
        for at in MAGIC.len()..CHECKED {
            let decoded = decode_changed(|bytes| bytes[at..].fill(0));
            assert_eq!(decoded, Err(HandleError::Damaged), "cut at {at}");
        }
        for at in 6..HANDLE_SIZE {
            let decoded = decode_changed(|bytes| bytes[at] ^= 1);
            assert_eq!(decoded, Err(HandleError::Damaged), "changed at {at}");
        }
        assert_eq!(
            Handle::decode(&handle(0, 8).encode()),
            Err(HandleError::Damaged)
        );
    }
}
