//! How a request passes from whoever holds the node's lock to its tester, and back.
//!
//! `tests/loom` builds this file over its own atomics, so they come from the parent module.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ofi_protocol::MAX_GROUP;

use super::atomic::AtomicU32;

// The word's bytes, from the low end: the unfinished buffers, a bit for each rail that wrote to
// them, all the buffers, and the failure. A free request's is zero.
const UNFINISHED: u32 = 0xff;
const RAILS_SHIFT: u32 = 8;
const COUNT_SHIFT: u32 = 16;
const FAILED: u32 = 1 << 24;

/// The default is free.
#[derive(Default)]
pub struct Status {
    word: AtomicU32,
    sizes: [AtomicU32; MAX_GROUP],
}

pub enum Outcome {
    Pending,
    Done,
    Failed,
    Free,
}

impl Status {
    #[inline]
    pub fn is_free(&self) -> bool {
        self.word.load(Acquire) == 0
    }

    /// Only a hint: it makes nothing else visible.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.word.load(Relaxed) & UNFINISHED != 0
    }

    #[inline]
    pub fn begin(&self, count: usize) {
        self.word
            .store(count as u32 * (1 << COUNT_SHIFT | 1), Relaxed);
    }

    #[inline]
    pub fn finish(&self, position: u8, size: u32, rails: u8) {
        self.sizes[usize::from(position) % MAX_GROUP].store(size, Relaxed);
        let word = self.word.load(Relaxed);
        if word != FAILED {
            self.word
                .store((word - 1) | u32::from(rails) << RAILS_SHIFT, Release);
        }
    }

    pub fn fail(&self) {
        self.word.store(FAILED, Release);
    }

    #[inline]
    pub fn free(&self) {
        self.word.store(0, Release);
    }

    /// If it is done, passes each buffer's size to `report`, then their sum and the rails to
    /// `conclude`, and frees it.
    #[inline(always)]
    pub fn collect(
        &self,
        mut report: impl FnMut(usize, u32),
        conclude: impl FnOnce(u32, u8),
    ) -> Outcome {
        let word = self.word.load(Acquire);
        let count = (word >> COUNT_SHIFT) as u8;
        if word & UNFINISHED != 0 {
            return Outcome::Pending;
        } else if count == 0 {
            return if word == 0 {
                Outcome::Free
            } else {
                Outcome::Failed
            };
        }
        let mut total = self.sizes[0].load(Relaxed);
        report(0, total);
        for position in 1..usize::from(count).min(MAX_GROUP) {
            let size = self.sizes[position].load(Relaxed);
            report(position, size);
            total = total.saturating_add(size);
        }
        conclude(total, (word >> RAILS_SHIFT) as u8);
        self.free();
        Outcome::Done
    }
}
