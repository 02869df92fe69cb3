//! Messages' names, and queues of what is kept under them.

use std::collections::VecDeque;

use crate::{FIRST_COUNT, precedes};

/// The n-th send with a tag goes to the n-th receive buffer with that tag. That is NCCL's rule
/// (the tag picks a buffer in the oldest group) in a form that a sender can follow blind.
///
/// It is one word, with the index above the tag, so that comparing and counting are one instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Name(u64);

impl Name {
    #[inline]
    pub fn new(tag: i32, index: u32) -> Self {
        Self(u64::from(index) << 32 | u64::from(tag as u32))
    }

    pub fn first(tag: i32) -> Self {
        Self::new(tag, FIRST_COUNT)
    }

    #[inline]
    pub fn tag(self) -> i32 {
        self.0 as i32
    }

    #[inline]
    pub fn index(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Returns this name, and becomes the next with its tag.
    #[inline]
    pub fn advance(&mut self) -> Self {
        let next = Self(self.0.wrapping_add(1 << 32));
        std::mem::replace(self, next)
    }

    #[inline]
    pub fn precedes(self, other: Self) -> bool {
        precedes(self.index(), other.index())
    }

    /// What traces call the message, at both ends.
    #[inline]
    pub fn number(self) -> u32 {
        self.index().wrapping_sub(FIRST_COUNT)
    }
}

/// Oldest first. The name that is looked for is usually at the front.
pub(crate) struct Queue<T>(VecDeque<(Name, T)>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Queue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, name: Name, value: T) {
        self.0.push_back((name, value));
    }

    #[inline(always)]
    pub fn get_mut(&mut self, name: Name) -> Option<&mut T> {
        let oldest = self.0.front()?.0;
        if oldest == name {
            return self.0.front_mut().map(|(_, value)| value);
        }
        // With one tag, and none taken out of turn, the index gives the position.
        let likely = name.index().wrapping_sub(oldest.index()) as usize;
        let position = match self.0.get(likely) {
            Some((other, _)) if *other == name => likely,
            _ => self.position(name)?,
        };
        Some(&mut self.0[position].1)
    }

    #[inline(always)]
    pub fn take(&mut self, name: Name) -> Option<T> {
        if self.0.front()?.0 != name {
            self.move_to_front(name)?;
        }
        self.0.pop_front().map(|(_, value)| value)
    }

    #[inline(never)]
    fn position(&self, name: Name) -> Option<usize> {
        self.0.iter().position(|(other, _)| *other == name)
    }

    #[inline(never)]
    fn move_to_front(&mut self, name: Name) -> Option<()> {
        let position = self.position(name)?;
        (0..position)
            .rev()
            .for_each(|before| self.0.swap(before, before + 1));
        Some(())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.0)
            .into_iter()
            .map(|(_, value)| value)
    }
}
