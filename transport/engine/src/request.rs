//! Requests: the words that `test` reads without taking a lock.
//!
//! Whoever holds the node's lock writes a pending request; once it is done, only its tester does.

mod status;

use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{self, AtomicU32, AtomicUsize};

use crossbeam_utils::atomic::AtomicCell;
use ofi_protocol::MAX_SENDS;
use ofi_tracing::Span;

use self::status::{Outcome, Status};
use crate::{Comm, Result};

/// Requests that are allocated together, when all before them are in use.
const CHUNK: usize = 8;

pub struct Request {
    status: Status,
    /// The node's count of polls when this was last tested.
    polls: AtomicU32,
    span: AtomicCell<Word>,
    comm: NonNull<Comm>,
}

/// Aligned like a `u64`, without which `AtomicCell` would take a lock.
#[derive(Clone, Copy, Default)]
#[repr(align(8))]
struct Word(Span);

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
    pub(crate) fn begin(&self, count: usize, polls: u32, span: Span) {
        self.polls.store(polls, Relaxed);
        self.span.store(Word(span));
        self.status.begin(count);
    }

    /// Takes back a request that the caller was never given.
    pub(crate) fn withdraw(&self) {
        self.comm().trace.abandon(self.span.load().0);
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
    #[inline]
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
            comm.trace.end(self.span.load().0, total);
            comm.note_written(rails);
        };
        match self.status.collect(report, conclude) {
            Outcome::Pending => Ok(false),
            Outcome::Done => Ok(true),
            Outcome::Failed => Err(comm.failure()),
            Outcome::Free => Err(crate::Error::argument(
                "test was called on a request that it had already reported done",
            )),
        }
    }
}

/// A comm's requests. They never move, since NCCL holds their addresses.
#[derive(Default)]
pub(crate) struct Requests {
    chunks: [OnceLock<Box<[Request; CHUNK]>>; MAX_SENDS / CHUNK],
    len: AtomicUsize,
    /// Where the search for a free one starts.
    next: AtomicUsize,
}

impl Requests {
    /// A free request, unless `limit` are in use. Call it, and `begin`, under the node's lock.
    #[inline]
    pub fn find_free(&self, comm: &Comm, limit: usize) -> Option<&Request> {
        let (len, mut index) = (self.len.load(Relaxed), self.next.load(Relaxed));
        for _ in 0..len {
            let request = &self.chunks[index / CHUNK].get()?[index % CHUNK];
            index = if index + 1 == len { 0 } else { index + 1 };
            if request.status.is_free() {
                self.next.store(index, Relaxed);
                return Some(request);
            }
        }
        (len < limit).then(|| self.grow(comm, len))
    }

    #[cold]
    fn grow(&self, comm: &Comm, len: usize) -> &Request {
        let new = |_| Request {
            status: Status::default(),
            polls: 0.into(),
            span: AtomicCell::default(),
            comm: comm.into(),
        };
        self.len.store(len + CHUNK, Relaxed);
        self.next.store(len + 1, Relaxed);
        &self.chunks[len / CHUNK].get_or_init(|| Box::new(std::array::from_fn(new)))[0]
    }
}
