//! Requests: the words that `test` reads without taking a lock.
//!
//! Whoever holds the node's lock writes a pending request; once it is done, only its tester does.

mod status;

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{self, AtomicPtr, AtomicU32};

use crossbeam_utils::atomic::AtomicCell;
use ofi_tracing::Span;
use parking_lot::Mutex;

use self::status::{Outcome, Status};
use crate::{Comm, Error, Result};

/// Requests that are allocated together, when all before them are in use.
const CHUNK: usize = 8;

pub struct Request {
    status: Status,
    /// The node's count of polls when this was last tested.
    polls: AtomicU32,
    span: AtomicCell<Word>,
    comm: NonNull<Comm>,
    /// The next in its ring.
    next: AtomicPtr<Request>,
}

/// Aligned like a `u64`, without which `AtomicCell` would take a lock.
#[derive(Clone, Copy, Default)]
#[repr(align(8))]
struct Word(Option<Span>);

const _: () = assert!(AtomicCell::<Word>::is_lock_free());

// SAFETY: the comm owns the request, and is itself shared between threads.
unsafe impl Send for Request {}
// SAFETY: as for `Send`.
unsafe impl Sync for Request {}

impl Request {
    #[inline]
    pub(crate) fn token(&self) -> ofi_protocol::Request {
        ofi_protocol::Request(ptr::from_ref(self).expose_provenance())
    }

    /// # Safety
    /// The token came from a request whose comm is still open.
    #[inline]
    pub(crate) unsafe fn from_token<'a>(token: ofi_protocol::Request) -> &'a Self {
        // SAFETY: the caller vouches for it.
        unsafe { &*ptr::with_exposed_provenance(token.0) }
    }

    #[inline]
    pub(crate) fn begin(&self, count: usize, polls: u32, span: Option<Span>) {
        self.polls.store(polls, Relaxed);
        self.span.store(Word(span));
        self.status.begin(count);
    }

    /// Takes back a request that the caller was never given.
    pub(crate) fn withdraw(&self) {
        (self.comm().trace).abandon(self.span.load().0.unwrap_or_default());
        self.status.free();
    }

    #[inline]
    pub(crate) fn finish(&self, position: u8, size: u32, rails: u8) {
        self.status.finish(position, size, rails);
    }

    pub(crate) fn fail(&self) {
        self.status.fail();
    }

    #[inline]
    fn comm(&self) -> &Comm {
        // SAFETY: a comm is boxed before it makes requests, and frees them when it is dropped.
        unsafe { self.comm.as_ref() }
    }

    /// If the request is done, passes each buffer's size to `report`, frees it and returns true.
    #[inline(always)]
    pub fn test(&self, report: impl FnMut(usize, u32)) -> Result<bool> {
        let comm = self.comm();
        if self.status.is_pending() {
            // Poll only if nobody has since this request's last test: one poll serves a sweep.
            if self.polls.load(Relaxed) == comm.node.polls() {
                comm.node.poll()?;
            }
            self.polls.store(comm.node.polls(), Relaxed);
        }
        let conclude = |total, rails| {
            if let Some(span) = self.span.load().0 {
                comm.trace.end(span, total);
            }
            comm.note_written(rails);
        };
        match self.status.collect(report, conclude) {
            Outcome::Pending => Ok(false),
            Outcome::Done => Ok(true),
            Outcome::Failed => Err(comm.failure()),
            Outcome::Free => Err(tested_twice()),
        }
    }
}

#[cold]
fn tested_twice() -> Error {
    Error::argument("test was called on a request that it had already reported done")
}

/// A comm's requests, linked in a ring. They never move, since NCCL holds their addresses.
#[derive(Default)]
pub(crate) struct Requests {
    /// The one that was handed out last, or null.
    latest: AtomicPtr<Request>,
    chunks: Mutex<Vec<Vec<Request>>>,
}

impl Requests {
    /// A free request, unless `limit` are in use. Call it, and `begin`, under the node's lock.
    #[inline(always)]
    pub fn find_free(&self, comm: &Comm, limit: usize) -> Option<&Request> {
        // Requests mostly end in the order in which they began.
        let oldest = self.advance().filter(|request| request.status.is_free());
        oldest.or_else(|| self.search(comm, limit))
    }

    #[inline(always)]
    fn advance(&self) -> Option<&Request> {
        // SAFETY: the pointers lead into `chunks`, whose requests last as long as `self`.
        let next = unsafe { &*self.latest.load(Relaxed).as_ref()?.next.load(Relaxed) };
        self.latest.store(ptr::from_ref(next).cast_mut(), Relaxed);
        Some(next)
    }

    #[cold]
    fn search(&self, comm: &Comm, limit: usize) -> Option<&Request> {
        let mut chunks = self.chunks.lock();
        let len = chunks.len() * CHUNK;
        // With the step just taken this is a full turn, which leaves the oldest next.
        let mut others = (1..len).filter_map(|_| self.advance());
        if let Some(free) = others.find(|request| request.status.is_free()) {
            return Some(free);
        } else if len >= limit {
            return None;
        }
        let new = |_| Request {
            status: Status::default(),
            polls: 0.into(),
            span: AtomicCell::default(),
            comm: comm.into(),
            next: AtomicPtr::default(),
        };
        chunks.push((0..CHUNK).map(new).collect());
        let chunk = &chunks[len / CHUNK];
        let address = |index: usize| ptr::from_ref(&chunk[index]).cast_mut();
        // SAFETY: as in `advance`.
        let latest = unsafe { self.latest.load(Relaxed).as_ref() };
        let oldest = latest.map_or(address(0), |latest| latest.next.swap(address(0), Relaxed));
        for (request, next) in chunk.iter().zip((1..CHUNK).map(address).chain([oldest])) {
            request.next.store(next, Relaxed);
        }
        self.latest.store(address(0), Relaxed);
        // SAFETY: as in `advance`.
        unsafe { address(0).as_ref() }
    }
}
