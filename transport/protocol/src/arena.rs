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
            fn from(id: u32) -> Self {
                Self(id)
            }
        }

        impl From<$name> for u32 {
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
    pub fn index(self) -> usize {
        index_of(self.0)
    }
}

fn index_of(id: u32) -> usize {
    id as usize % CAPACITY
}

pub(crate) struct Arena<K, V> {
    entries: Vec<(u32, Option<V>)>,
    free: Vec<u32>,
    key: PhantomData<K>,
}

impl<K, V> Default for Arena<K, V> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            free: Vec::new(),
            key: PhantomData,
        }
    }
}

impl<K: Copy + From<u32> + Into<u32>, V> Arena<K, V> {
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.len() == self.free.len()
    }

    pub fn has_room_for(&self, count: usize) -> bool {
        self.len() + count <= CAPACITY
    }

    #[inline]
    pub fn insert(&mut self, value: V) -> K {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let (id, slot) = &mut self.entries[index as usize];
        *id = id
            .checked_add(1 << INDEX_BITS)
            .unwrap_or(index | 1 << INDEX_BITS);
        *slot = Some(value);
        K::from(*id)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        assert!(self.entries.len() < CAPACITY, "a table outgrew its ids");
        let index = self.entries.len() as u32;
        self.entries.push((index, None));
        index
    }

    #[inline]
    pub fn get(&self, key: K) -> Option<&V> {
        let (id, slot) = self.entries.get(index_of(key.into()))?;
        slot.as_ref().filter(|_| *id == key.into())
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        let (id, slot) = self.entries.get_mut(index_of(key.into()))?;
        slot.as_mut().filter(|_| *id == key.into())
    }

    /// The live id that shares `partial`'s index, whatever its generation.
    pub fn occupant(&self, partial: u32) -> Option<K> {
        let (id, slot) = self.entries.get(index_of(partial))?;
        slot.as_ref().map(|_| K::from(*id))
    }

    #[inline]
    pub fn remove(&mut self, key: K) -> Option<V> {
        let index = index_of(key.into());
        let (id, slot) = self.entries.get_mut(index)?;
        if *id != key.into() || slot.is_none() {
            return None;
        }
        self.free.push(index as u32);
        slot.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.entries
            .iter()
            .filter_map(|(id, slot)| Some((K::from(*id), slot.as_ref()?)))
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

    #[inline]
    fn index(&self, key: K) -> &V {
        self.get(key).expect("a stale id")
    }
}

impl<K: Copy + From<u32> + Into<u32>, V> IndexMut<K> for Arena<K, V> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut V {
        self.get_mut(key).expect("a stale id")
    }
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
