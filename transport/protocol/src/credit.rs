//! Credit, which bounds the bytes of eager messages that wait at a peer for their receives.

use crate::precedes;

pub(crate) struct Credit {
    spent: u32,
    regained: u32,
    received: u32,
    consumed: u32,
    reported: u32,
}

impl Credit {
    const BUDGET: u32 = 4 << 20;
    /// Charged for each message, so that empty ones are bounded too.
    const OVERHEAD: u32 = 256;

    pub fn new() -> Self {
        let start = u32::MAX - Self::BUDGET / 64;
        Self {
            spent: start,
            regained: start,
            received: start,
            consumed: start,
            reported: start,
        }
    }

    #[inline]
    pub fn spend(&mut self, size: u32) -> bool {
        Self::charge(&mut self.spent, self.regained, size)
    }

    /// Takes back what was spent on a message that never left.
    pub fn refund(&mut self, size: u32) {
        self.spent = self.spent.wrapping_sub(size + Self::OVERHEAD);
    }

    #[inline]
    pub fn regain(&mut self, total: u32) {
        if precedes(self.regained, total) {
            self.regained = total;
        }
    }

    /// False if the peer has overspent.
    #[inline]
    pub fn receive(&mut self, size: u32) -> bool {
        Self::charge(&mut self.received, self.consumed, size)
    }

    #[inline]
    pub fn consume(&mut self, size: u32) {
        self.consumed = self.consumed.wrapping_add(size + Self::OVERHEAD);
    }

    #[inline]
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    #[inline]
    pub fn must_report(&self) -> bool {
        self.consumed.wrapping_sub(self.reported) >= Self::BUDGET / 4
    }

    #[inline]
    pub fn note_reported(&mut self) {
        self.reported = self.consumed;
    }

    #[inline]
    fn charge(used: &mut u32, freed: u32, size: u32) -> bool {
        let after = used.wrapping_add(size + Self::OVERHEAD);
        let affordable = after.wrapping_sub(freed) <= Self::BUDGET;
        if affordable {
            *used = after;
        }
        affordable
    }
}
