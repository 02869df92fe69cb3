//! The 32 bits that say which stripe of which receive has landed.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arena::{INDEX_BITS, ReceiveId};

pub const MAX_STRIPES: usize = 8;

/// The receive's index and the low five bits of its generation.
const RECEIVE_BITS: u32 = INDEX_BITS + 5;
const RECEIVE_MASK: u32 = (1 << RECEIVE_BITS) - 1;

/// From the low end: the receive, the stripe's index (3 bits), the last stripe's index (3 bits),
/// and whether the message fills its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Immediate(pub u32);

impl Immediate {
    pub(crate) fn new(receive: ReceiveId, index: usize, count: usize, full: bool) -> Self {
        let stripe = index as u32 | (count as u32 - 1) << 3 | u32::from(full) << 6;
        Self(receive.0 & RECEIVE_MASK | stripe << RECEIVE_BITS)
    }

    pub(crate) fn names(self, receive: ReceiveId) -> bool {
        (self.0 ^ receive.0) & RECEIVE_MASK == 0
    }

    pub fn index(self) -> usize {
        (self.0 >> RECEIVE_BITS & 7) as usize
    }

    /// A bit for each stripe of the message.
    pub fn all_stripes(self) -> u8 {
        u8::MAX >> (7 - (self.0 >> (RECEIVE_BITS + 3) & 7))
    }

    pub fn is_full(self) -> bool {
        self.0 >> 31 == 1
    }
}
