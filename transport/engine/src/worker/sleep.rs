//! How a worker goes to sleep without missing work that is left for it at that moment.
//!
//! `tests/loom` builds this file over its own atomics, so they come from the parent module.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::atomic::{AtomicBool, fence};

#[derive(Default)]
pub struct Sleep {
    asleep: AtomicBool,
}

impl Sleep {
    /// Call it after leaving work. It calls `ring` if the worker may not have seen that work.
    #[inline]
    pub fn interrupt(&self, ring: impl FnOnce()) {
        // Pairs with the fence in `enter`: either we see it asleep, or it sees our work.
        fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            ring();
        }
    }

    /// `wait` must look for work once more, and block until a ring only if there is none.
    pub fn enter(&self, wait: impl FnOnce()) {
        self.asleep.store(true, Relaxed);
        fence(SeqCst);
        wait();
        self.asleep.store(false, Relaxed);
    }
}
