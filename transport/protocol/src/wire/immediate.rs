//! The 32 bits that say which stripe of which receive has landed.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arena::{INDEX_BITS, ReceiveId};

pub const MAX_STRIPES: usize = 8;

/// The receive's index and the low four bits of its generation.
const RECEIVE_BITS: u32 = INDEX_BITS + 4;
const RECEIVE_MASK: u32 = (1 << RECEIVE_BITS) - 1;

/// From the low end: the receive, the stripe's index (3 bits), the last stripe's index (3 bits),
/// `PATIENT` and `FULL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Immediate(pub u32);

impl Immediate {
    /// The sender has other messages under way, so it can wait for this one's acknowledgement.
    const PATIENT: u32 = 1 << 30;
    /// The message fills its receive.
    const FULL: u32 = 1 << 31;

    /// For the first of `count` stripes.
    #[inline]
    pub(crate) fn new(receive: ReceiveId, count: usize, full: bool, patient: bool) -> Self {
        let flags = (u32::from(full) * Self::FULL) | (u32::from(patient) * Self::PATIENT);
        Self(receive.0 & RECEIVE_MASK | (count as u32 - 1) << (RECEIVE_BITS + 3) | flags)
    }

    #[inline]
    pub(crate) fn of_stripe(self, index: usize) -> Self {
        Self(self.0 | (index as u32) << RECEIVE_BITS)
    }

    #[inline]
    pub(crate) fn names(self, receive: ReceiveId) -> bool {
        (self.0 ^ receive.0) & RECEIVE_MASK == 0
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> RECEIVE_BITS & 7) as usize
    }

    /// A bit for each stripe of the message.
    #[inline]
    pub fn all_stripes(self) -> u8 {
        u8::MAX >> (7 - (self.0 >> (RECEIVE_BITS + 3) & 7))
    }

    #[inline]
    pub fn is_full(self) -> bool {
        self.0 & Self::FULL != 0
    }

    #[inline]
    pub fn is_patient(self) -> bool {
        self.0 & Self::PATIENT != 0
    }
}
