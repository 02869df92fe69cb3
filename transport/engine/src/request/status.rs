//! How a request passes from whoever holds the node's lock to its tester, and back.
//!
//! `tests/loom` builds this file over its own atomics, so they come from the parent module.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ofi_protocol::MAX_GROUP;

use super::atomic::{AtomicU8, AtomicU32};

const FREE: u8 = 0;
const PENDING: u8 = 1;
const DONE: u8 = 2;
const FAILED: u8 = 3;

/// The default is free.
#[derive(Default)]
pub struct Status {
    state: AtomicU8,
    /// Buffers in the group, and how many of them are unfinished.
    count: AtomicU8,
    unfinished: AtomicU8,
    /// A bit for each rail that wrote to them.
    rails: AtomicU8,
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
        self.state.load(Acquire) == FREE
    }

    /// Only a hint: it makes nothing else visible.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.state.load(Relaxed) == PENDING
    }

    #[inline]
    pub fn begin(&self, count: usize) {
        self.count.store(count as u8, Relaxed);
        self.unfinished.store(count as u8, Relaxed);
        self.rails.store(0, Relaxed);
        self.state.store(PENDING, Relaxed);
    }

    #[inline]
    pub fn finish(&self, position: u8, size: u32, rails: u8) {
        self.sizes[usize::from(position) % MAX_GROUP].store(size, Relaxed);
        self.rails.store(self.rails.load(Relaxed) | rails, Relaxed);
        let unfinished = self.unfinished.load(Relaxed) - 1;
        self.unfinished.store(unfinished, Relaxed);
        if unfinished == 0 {
            self.state.store(DONE, Release);
        }
    }

    pub fn fail(&self) {
        self.state.store(FAILED, Release);
    }

    #[inline]
    pub fn free(&self) {
        self.state.store(FREE, Release);
    }

    /// If it is done, passes each buffer's size to `report`, then their sum and the rails to
    /// `conclude`, and frees it.
    #[inline]
    pub fn collect(
        &self,
        mut report: impl FnMut(usize, u32),
        conclude: impl FnOnce(u32, u8),
    ) -> Outcome {
        match self.state.load(Acquire) {
            PENDING => Outcome::Pending,
            DONE => {
                let mut total = 0u32;
                let sizes = self.sizes.iter().take(self.count.load(Relaxed).into());
                for (position, size) in sizes.enumerate() {
                    report(position, size.load(Relaxed));
                    total = total.saturating_add(size.load(Relaxed));
                }
                conclude(total, self.rails.load(Relaxed));
                self.free();
                Outcome::Done
            }
            FAILED => Outcome::Failed,
            _ => Outcome::Free,
        }
    }
}
