//! Endpoint names as they travel. Socket addresses shrink to address and port, so that a handle
//! holds every rail's.

use std::net::{IpAddr, SocketAddr};

use ofi_fabric::Name;
use ofi_protocol::Address;

use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) enum AddressFormat {
    Socket,
    Opaque,
}

impl AddressFormat {
    pub fn pack(self, name: &Name) -> Result<Address> {
        let bytes = match (self, name.socket_address()) {
            (Self::Socket, Some(SocketAddr::V4(v4))) => {
                [&v4.ip().octets()[..], &v4.port().to_le_bytes()].concat()
            }
            (Self::Socket, Some(SocketAddr::V6(v6))) => {
                [&v6.ip().octets()[..], &v6.port().to_le_bytes()].concat()
            }
            _ => name.bytes().to_vec(),
        };
        Address::try_from(&bytes[..]).map_err(|_| {
            Error::system(format_args!(
                "the provider's addresses take {} bytes, which is too many",
                bytes.len()
            ))
        })
    }

    pub fn unpack(self, address: &Address) -> Name {
        self.socket(address).map_or_else(
            || Name::from_bytes(address).expect("names are longer than addresses"),
            Name::from,
        )
    }

    pub fn socket(self, address: &Address) -> Option<SocketAddr> {
        let (ip, port) = address
            .split_last_chunk()
            .filter(|_| matches!(self, Self::Socket))?;
        let ip = <[u8; 4]>::try_from(ip)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from))
            .ok()?;
        Some(SocketAddr::new(ip, u16::from_le_bytes(*port)))
    }

    pub fn describe(self, address: &Address) -> String {
        self.socket(address).map_or_else(
            || address.iter().map(|byte| format!("{byte:02x}")).collect(),
            |socket| socket.to_string(),
        )
    }
}
