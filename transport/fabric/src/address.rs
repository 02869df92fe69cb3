//! Endpoint names in the provider's own format.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use socket2::{SockAddr, SockAddrStorage};

use crate::error::{Result, check};

const CAPACITY: usize = 256;

/// Zeros follow the name, so a provider that expects a longer one reads nothing else.
#[derive(Clone)]
#[repr(C, align(8))]
pub struct Name {
    bytes: [u8; CAPACITY],
    len: usize,
}

impl Name {
    pub fn from_bytes(name: &[u8]) -> Option<Self> {
        let mut bytes = [0; CAPACITY];
        bytes[..CAPACITY - 1]
            .get_mut(..name.len())?
            .copy_from_slice(name);
        Some(Self {
            bytes,
            len: name.len(),
        })
    }

    pub(crate) fn read(getname: impl FnOnce(*mut c_void, *mut usize) -> c_int) -> Result<Self> {
        let mut name = Self {
            bytes: [0; CAPACITY],
            len: CAPACITY,
        };
        check(
            "fi_getname",
            getname(name.bytes.as_mut_ptr().cast(), &mut name.len) as isize,
        )?;
        Ok(name)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(crate) fn ptr(&self) -> *const c_void {
        self.bytes.as_ptr().cast()
    }

    /// For providers whose names are `sockaddr`s.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: `bytes` is aligned and longer than a `sockaddr_storage`, for which any bytes are valid.
        unsafe {
            *storage.view_as::<libc::sockaddr_storage>() =
                self.ptr().cast::<libc::sockaddr_storage>().read();
            SockAddr::new(
                storage,
                size_of::<libc::sockaddr_storage>() as libc::socklen_t,
            )
            .as_socket()
        }
    }
}

impl From<SocketAddr> for Name {
    fn from(address: SocketAddr) -> Self {
        let address = SockAddr::from(address);
        // SAFETY: a `SockAddr` holds `len` initialised bytes.
        let bytes =
            unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as usize) };
        Self::from_bytes(bytes).expect("a socket address fits")
    }
}
