//! Tracing for the plugin: each event is declared once and feeds every back end.

mod config;
pub mod log;

pub use config::{Config, Dimensions, Rail, RangeFormat};
use nccl_net_sys::profiler::Callback;

#[derive(Debug, thiserror::Error)]
pub enum Error {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Recv,
}

/// `Flush` is a range: from `iflush` until it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Range {
    Send,
    Recv,
    SendEager,
    SendWriteSeg,
    WriteCtrlStart,
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    SendCtrlRecv,
    RecvSegmentComplete,
    EagerRecv,
    Read,
    PendingInsert,
    PendingRemove,
    Retry,
    Stall,
    Failover,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    pub rail: u8,
    pub bytes: u32,
    pub seq: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span(u64);

#[derive(Debug)]
pub struct Tracer(());

impl Tracer {
    pub fn start(_config: &Config, _devices: &[Vec<Rail>]) -> Result<Self, Error> {
        Ok(Self(()))
    }
    pub fn add_device(&self, _rails: &[Rail]) {}
    pub fn set_profiler(&self, _callback: impl Into<Option<Callback>>) {}
    pub fn comm(&self, _device: usize, _direction: Direction, _peer: &str) -> CommTrace {
        CommTrace(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct CommTrace(());

impl CommTrace {
    pub const fn disabled() -> Self {
        Self(())
    }
    pub fn begin(&self, _range: Range, _fields: Fields) -> Span {
        Span(0)
    }
    pub fn begin_request(&self, _range: Range, _fields: Fields, _phandle: usize) -> Span {
        Span(0)
    }
    pub fn end(&self, _span: Span, _bytes: u32) {}
    pub fn abandon(&self, _span: Span) {}
    pub fn mark(&self, _mark: Mark, _fields: Fields) {}
    pub fn close(&self) {}
}
