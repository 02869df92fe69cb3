//! Drives messages over many comms from one thread, as NCCL's progress thread does.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nccl_net_host::{Buffer, RecvComm, Region, Request, SendComm};

use crate::bench::args::Plan;

/// After this long without progress a rank yields between polls, in case its peer needs the core.
const SPIN_BEFORE_YIELD: Duration = Duration::from_micros(20);
const POLLS_PER_CLOCK_READ: u64 = 16;

pub struct Poll {
    pub moved: bool,
    pub done: bool,
}

/// Polls until done, and fails if nothing moves for `timeout`.
pub fn spin(
    timeout: Duration,
    awaited: &str,
    mut poll: impl FnMut() -> Result<Poll>,
) -> Result<()> {
    let (mut idle_polls, mut idle_since, mut yielding) = (0, None, false);
    loop {
        match poll()? {
            Poll { done: true, .. } => return Ok(()),
            Poll { moved: true, .. } => (idle_polls, idle_since, yielding) = (0, None, false),
            _ => idle_polls += 1,
        }
        if yielding || idle_polls >= POLLS_PER_CLOCK_READ {
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            ensure!(idle < timeout, "{awaited} made no progress for {timeout:?}");
            (idle_polls, yielding) = (0, idle > SPIN_BEFORE_YIELD);
        }
        if yielding {
            std::thread::yield_now();
        }
    }
}

/// This rank's end of a connection.
pub enum End {
    Send(SendComm),
    Recv(RecvComm),
}

impl End {
    pub fn sends(&self) -> bool {
        matches!(self, Self::Send(_))
    }

    pub fn register(&self, buffer: &Buffer) -> Result<Region> {
        Ok(match self {
            Self::Send(comm) => comm.register(buffer),
            Self::Recv(comm) => comm.register(buffer),
        }?)
    }

    /// `None` means "call again".
    pub fn post(&self, region: &Region, bytes: Range<usize>) -> Result<Option<Request<'_>>> {
        Ok(match self {
            Self::Send(comm) => comm.isend(region.span(bytes)),
            Self::Recv(comm) => comm.irecv(&[region.span(bytes)]),
        }?)
    }
}

/// Memory that is resident, so that no measurement pays for page faults, and never empty.
pub fn resident_buffer(len: usize) -> Result<Buffer> {
    let buffer = Buffer::new(len.max(1)).with_context(|| format!("cannot allocate {len} bytes"))?;
    buffer.fill(1);
    Ok(buffer)
}

/// Ends that share one buffer, each with a window of messages in flight.
pub struct Streams<'a> {
    streams: Vec<Stream<'a>>,
    window: usize,
    timeout: Duration,
}

struct Stream<'a> {
    end: &'a End,
    region: Region,
    in_flight: VecDeque<(Request<'a>, Range<usize>)>,
    posted: usize,
}

impl<'a> Streams<'a> {
    pub fn new(ends: &'a [End], buffer: &Buffer, plan: &Plan) -> Result<Self> {
        let streams = ends.iter().map(|end| {
            let in_flight = VecDeque::with_capacity(plan.window);
            Ok(Stream {
                end,
                region: end.register(buffer)?,
                in_flight,
                posted: 0,
            })
        });
        Ok(Self {
            streams: streams.collect::<Result<_>>()?,
            window: plan.window,
            timeout: plan.timeout,
        })
    }

    /// Moves messages until none is left. `place(end, n)` gives the bytes of the nth message on
    /// that end, or `None` past its last. `landed` is told of each message received.
    pub fn pump(
        &mut self,
        place: impl Fn(usize, usize) -> Option<Range<usize>>,
        mut landed: impl FnMut(Range<usize>),
    ) -> Result<()> {
        self.streams.iter_mut().for_each(|stream| stream.posted = 0);
        spin(self.timeout, "transfers", || {
            let mut poll = Poll {
                moved: false,
                done: true,
            };
            for (index, stream) in self.streams.iter_mut().enumerate() {
                poll.moved |= stream.post(self.window, |n| place(index, n))?;
            }
            for (index, stream) in self.streams.iter_mut().enumerate() {
                poll.moved |= stream.reap(&mut landed)?;
                poll.done &= stream.in_flight.is_empty() && place(index, stream.posted).is_none();
            }
            Ok(poll)
        })
    }
}

impl Stream<'_> {
    fn post(
        &mut self,
        window: usize,
        place: impl Fn(usize) -> Option<Range<usize>>,
    ) -> Result<bool> {
        let before = self.posted;
        while self.in_flight.len() < window
            && let Some(bytes) = place(self.posted)
            && let Some(request) = self.end.post(&self.region, bytes.clone())?
        {
            self.in_flight.push_back((request, bytes));
            self.posted += 1;
        }
        Ok(self.posted > before)
    }

    /// Like NCCL, tests only the oldest request.
    fn reap(&mut self, landed: &mut impl FnMut(Range<usize>)) -> Result<bool> {
        let before = self.in_flight.len();
        while let Some((request, bytes)) = self.in_flight.front_mut()
            && request.test()?
        {
            if !self.end.sends() {
                let (reported, sent) = (request.sizes()[0], bytes.len());
                ensure!(
                    reported as usize == sent,
                    "a message of {sent} bytes arrived as {reported}"
                );
                landed(bytes.clone());
            }
            self.in_flight.pop_front();
        }
        Ok(self.in_flight.len() < before)
    }
}
