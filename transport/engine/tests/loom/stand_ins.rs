//! What parking_lot's lock and crossbeam's queue promise, in terms that loom can follow.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::atomic::AtomicUsize;

pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

pub enum MutexGuard {}

impl MutexGuard {
    pub fn unlock_fair<T>(guard: loom::sync::MutexGuard<T>) {
        drop(guard);
    }
}

/// For one consumer, who may be late to see a push unless something else orders the two.
pub struct SegQueue<T> {
    pushed: AtomicUsize,
    /// Hidden from loom, so that this lock orders nothing. A popped item leaves `None`.
    items: std::sync::Mutex<Vec<Option<T>>>,
}

impl<T> SegQueue<T> {
    pub fn new() -> Self {
        Self {
            pushed: AtomicUsize::new(0),
            items: Default::default(),
        }
    }

    pub fn push(&self, item: T) {
        self.pushed.fetch_add(1, Release);
        self.items.lock().unwrap().push(Some(item));
    }

    pub fn pop(&self) -> Option<T> {
        let visible = self.pushed.load(Acquire);
        let mut items = self.items.lock().unwrap();
        items.iter_mut().take(visible).find_map(Option::take)
    }

    pub fn is_empty(&self) -> bool {
        let visible = self.pushed.load(Acquire);
        let items = self.items.lock().unwrap();
        items.iter().take(visible).all(Option::is_none)
    }
}
