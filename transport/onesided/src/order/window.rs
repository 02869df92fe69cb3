//! Registered memory, and places in it.

use std::collections::HashMap;

use ofi_transport::{Error, Result};

use super::Bytes;

/// How data reaches a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Host,
    /// GPU memory that the NIC reads and writes.
    Direct,
    /// GPU memory that is copied through a slot.
    Staged,
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub address: usize,
    pub len: usize,
    pub access: Access,
}

/// Ranks register windows in the same order, so a window has the same number on all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spot {
    pub window: u32,
    pub offset: u64,
}

/// An addition to a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    pub at: Spot,
    pub value: u64,
}

impl Spot {
    pub(super) fn after(self, bytes: u64) -> Self {
        Self {
            offset: self.offset + bytes,
            ..self
        }
    }

    pub(super) fn check(self, len: u64, window_len: u64) -> Result<()> {
        match self.offset.checked_add(len) {
            Some(end) if end <= window_len => Ok(()),
            _ => Err(Error::argument(format_args!(
                "{len} bytes at offset {} are outside a window of {window_len} bytes",
                self.offset
            ))),
        }
    }
}

#[derive(Default)]
pub struct Windows(pub HashMap<u32, Window>);

impl Windows {
    pub(super) fn locate(&self, spot: Spot, len: u64) -> Result<(Bytes, Access)> {
        let window = self.0.get(&spot.window).ok_or_else(unregistered)?;
        spot.check(len, window.len as u64)?;
        let bytes = Bytes {
            region: spot.window,
            address: window.address + spot.offset as usize,
            len: len as usize,
        };
        Ok((bytes, window.access))
    }
}

pub(super) fn unregistered() -> Error {
    Error::argument("the window is not registered, or has been deregistered")
}

pub(super) fn check_signal_alignment(place: u64) -> Result<()> {
    if place.is_multiple_of(8) {
        return Ok(());
    }
    Err(Error::argument("a signal must be aligned to 8 bytes"))
}
