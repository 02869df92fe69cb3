//! The trace of one comm: the calls on the data path, and the ranges that are open.

use std::fmt;
use std::sync::Arc;

use ofi_tracing_events::{Fields, Mark, Range};
use parking_lot::Mutex;
use slotmap::{Key, SlotMap};

use crate::profiler::{Profiler, ProfilerEvent};
use crate::recorder::{OpenRange, Recorder};

/// Which end of a connection a comm is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Recv,
}

slotmap::new_key_type! {
    /// An open range of one [`CommTrace`]. Ending the default, or a span that has ended
    /// already, does nothing.
    pub struct Span;
}

/// Where a comm reports its events. With no back end on, each call is one branch.
#[derive(Clone, Default)]
pub struct CommTrace {
    /// Whether a back end other than NCCL's profiler is on.
    records: bool,
    comm: Option<Arc<Comm>>,
}

impl CommTrace {
    /// A trace that reports to nobody.
    pub const fn disabled() -> Self {
        Self {
            records: false,
            comm: None,
        }
    }

    pub(crate) fn new(comm: Arc<Comm>) -> Self {
        let records = comm.with(|live| live.recorder.records());
        Self {
            records,
            comm: Some(comm),
        }
    }

    /// Whether fields that take work to find would be used.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.records
    }

    #[inline]
    pub fn begin(&self, range: Range, fields: Fields) -> Span {
        self.begin_request(range, fields, 0)
    }

    /// Like `begin`, where even gathering the fields would cost too much when nothing records.
    #[inline(always)]
    pub fn begin_with(&self, range: Range, fields: impl FnOnce() -> Fields) -> Option<Span> {
        if self.records {
            Some(self.begin(range, fields()))
        } else {
            None
        }
    }

    /// Begins a `Send` or `Recv` that NCCL's profiler sees too, unless `phandle` is 0.
    ///
    /// NCCL passes a handle whether or not it has a profiler, and only its callback can tell.
    #[inline]
    pub fn begin_request(&self, range: Range, fields: Fields, phandle: usize) -> Span {
        if (self.records | (phandle != 0))
            && let Some(comm) = &self.comm
        {
            let profiled = comm.profiler.start(range, fields.bytes, phandle);
            if self.records || profiled.is_some() {
                return comm.begin(range, fields, profiled);
            }
        }
        Span::null()
    }

    /// Ends a range that moved `bytes`.
    #[inline]
    pub fn end(&self, span: Span, bytes: u32) {
        self.finish(span, Some(bytes));
    }

    /// Ends a range that an abort or a failover cut short. It counts as moving nothing.
    #[inline]
    pub fn abandon(&self, span: Span) {
        self.finish(span, None);
    }

    #[inline]
    pub fn mark(&self, mark: Mark, fields: Fields) {
        if self.records
            && let Some(comm) = &self.comm
        {
            comm.mark(mark, fields);
        }
    }

    /// Abandons the open ranges and destroys the comm's domain, for every clone. Dropping the
    /// last clone does the same.
    pub fn close(&self) {
        if let Some(comm) = &self.comm {
            comm.close();
        }
    }

    #[inline]
    fn finish(&self, span: Span, moved: Option<u32>) {
        if !span.is_null()
            && let Some(comm) = &self.comm
        {
            comm.finish(span, moved);
        }
    }
}

impl fmt::Debug for CommTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CommTrace").field(&self.records).finish()
    }
}

pub(crate) struct Comm {
    profiler: Arc<Profiler>,
    /// `None` once closed. Back ends are called under this lock, so never after that.
    live: Mutex<Option<Live>>,
}

struct Live {
    recorder: Recorder,
    open: SlotMap<Span, (OpenRange, Option<ProfilerEvent>)>,
}

impl Comm {
    pub fn new(recorder: Recorder, profiler: Arc<Profiler>) -> Self {
        let open = SlotMap::with_key();
        Self {
            profiler,
            live: Mutex::new(Some(Live { recorder, open })),
        }
    }

    fn with<T: Default>(&self, call: impl FnOnce(&mut Live) -> T) -> T {
        self.live.lock().as_mut().map(call).unwrap_or_default()
    }

    #[cold]
    #[inline(never)]
    fn begin(&self, range: Range, fields: Fields, mut profiled: Option<ProfilerEvent>) -> Span {
        let span = self.with(|Live { recorder, open }| {
            open.insert_with_key(|span| {
                let request = span.data().as_ffi();
                (recorder.begin(range, fields, request), profiled.take())
            })
        });
        // Still here only if the comm is closed.
        self.profiler.stop(profiled);
        span
    }

    #[cold]
    #[inline(never)]
    fn finish(&self, span: Span, moved: Option<u32>) {
        self.with(|live| {
            if let Some((range, profiled)) = live.open.remove(span) {
                live.recorder.end(&range, moved);
                self.profiler.stop(profiled);
            }
        });
    }

    #[cold]
    #[inline(never)]
    fn mark(&self, mark: Mark, fields: Fields) {
        self.with(|live| live.recorder.mark(mark, fields));
    }

    pub fn close(&self) {
        // Held to the end, so that a second closer returns only once the domain is gone.
        let mut live = self.live.lock();
        if let Some(Live { recorder, open }) = live.take() {
            for (_, (range, profiled)) in open {
                recorder.end(&range, None);
                self.profiler.stop(profiled);
            }
        }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.close();
    }
}
