//! Tables whose ids fit in 32 bits, travel on the wire, and go stale when their entry is removed.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const INDEX_BITS: u32 = 20;
const CAPACITY: usize = 1 << INDEX_BITS;

macro_rules! ids {
    ($($name:ident),*) => {$(
        /// A generation above an index. Zero names nothing.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl From<u32> for $name {
            #[inline]
            fn from(id: u32) -> Self {
                Self(id)
            }
        }

        impl From<$name> for u32 {
            #[inline]
            fn from(id: $name) -> u32 {
                id.0
            }
        }
    )*};
}

ids!(
    PeerId, LinkId, ListenerId, CommId, SendId, ReceiveId, StripeId
);

impl LinkId {
    /// A small number that no other open link has.
    #[inline]
    pub fn index(self) -> usize {
        index_of(self.0)
    }
}

#[inline(always)]
fn index_of(id: u32) -> usize {
    id as usize % CAPACITY
}

pub(crate) struct Arena<K, V> {
    entries: Vec<Entry<V>>,
    /// The entry that was freed last, or one past the end.
    free: u32,
    len: usize,
    key: PhantomData<K>,
}

struct Entry<V> {
    id: u32,
    next_free: u32,
    value: Option<V>,
}

impl<K, V> Default for Arena<K, V> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            free: 0,
            len: 0,
            key: PhantomData,
        }
    }
}

impl<K: Copy + From<u32> + Into<u32>, V> Arena<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn has_room_for(&self, count: usize) -> bool {
        self.len <= CAPACITY - count
    }

    #[inline(always)]
    pub fn insert(&mut self, value: V) -> K {
        self.insert_with(|_| value).0
    }

    /// Builds the value in its place, which spares a large one a copy.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce(K) -> V) -> (K, &mut V) {
        let index = self.free;
        if index as usize >= self.entries.len() {
            self.grow();
        }
        let entry = &mut self.entries[index as usize];
        (self.free, self.len) = (entry.next_free, self.len + 1);
        entry.id = (entry.id.checked_add(1 << INDEX_BITS)).unwrap_or(index | 1 << INDEX_BITS);
        let id = K::from(entry.id);
        (id, entry.value.insert(make(id)))
    }

    #[cold]
    fn grow(&mut self) {
        assert!(self.entries.len() < CAPACITY, "a table outgrew its ids");
        let id = self.entries.len() as u32;
        self.entries.push(Entry {
            id,
            next_free: id + 1,
            value: None,
        });
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        match self.entries.get(index_of(key.into())) {
            Some(Entry {
                id,
                value: Some(value),
                ..
            }) if *id == key.into() => Some(value),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match self.entries.get_mut(index_of(key.into())) {
            Some(Entry {
                id,
                value: Some(value),
                ..
            }) if *id == key.into() => Some(value),
            _ => None,
        }
    }

    /// The entry that shares `partial`'s index, whatever its generation.
    #[inline(always)]
    pub fn occupant(&mut self, partial: u32) -> Option<(K, &mut V)> {
        let entry = self.entries.get_mut(index_of(partial))?;
        Some((K::from(entry.id), entry.value.as_mut()?))
    }

    #[inline(always)]
    pub fn remove(&mut self, key: K) -> Option<V> {
        let index = index_of(key.into());
        let entry = self.entries.get_mut(index)?;
        if entry.id != key.into() || entry.value.is_none() {
            return None;
        }
        entry.next_free = std::mem::replace(&mut self.free, index as u32);
        self.len -= 1;
        entry.value.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.entries
            .iter()
            .filter_map(|entry| Some((K::from(entry.id), entry.value.as_ref()?)))
    }

    /// The matching ids, collected so that the caller may change the table as it goes.
    pub fn ids_where(&self, mut wanted: impl FnMut(&V) -> bool) -> Vec<K> {
        self.iter()
            .filter(|(_, value)| wanted(value))
            .map(|(id, _)| id)
            .collect()
    }
}

impl<K: Copy + From<u32> + Into<u32>, V> Index<K> for Arena<K, V> {
    type Output = V;

    #[inline(always)]
    fn index(&self, key: K) -> &V {
        self.get(key).unwrap_or_else(|| stale())
    }
}

impl<K: Copy + From<u32> + Into<u32>, V> IndexMut<K> for Arena<K, V> {
    #[inline(always)]
    fn index_mut(&mut self, key: K) -> &mut V {
        self.get_mut(key).unwrap_or_else(|| stale())
    }
}

#[cold]
fn stale() -> ! {
    panic!("a stale id")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_stale_and_are_never_zero_as_generations_wrap() {
        let mut arena = Arena::<CommId, u32>::default();
        let mut previous = CommId(0);
        for round in 0..10_000 {
            let id = arena.insert(round);
            assert_ne!(id, CommId(0));
            assert_eq!(arena.get(previous), None);
            assert_eq!(arena.remove(id), Some(round));
            assert_eq!(arena.remove(id), None);
            previous = id;
        }
        assert_eq!(arena.entries.len(), 1);
    }
}
