//! Streams of messages in which every byte and every size is checked.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Deref;

use nccl_net_host::sys::{PTR_CUDA, PTR_HOST};
use nccl_net_host::{Buffer, Comm, RecvComm, Region, Request, Result, SendComm};

use crate::wait::Idle;
use crate::{KIB, MIB, complete};

/// Bytes after each message that must stay as they were.
const GUARD: [u8; 64] = [0xee; 64];

/// The bytes of message `id`. They differ from one message, and one word, to the next.
pub fn pattern(id: u64, len: usize) -> Vec<u8> {
    let first = (id + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut words = vec![[0; 8]; len.div_ceil(8)];
    for (word, index) in words.iter_mut().zip(0u64..) {
        *word = (first ^ index.wrapping_mul(0x0101_0101_0101_0103)).to_le_bytes();
    }
    let mut bytes = words.into_flattened();
    bytes.truncate(len);
    bytes
}

/// A registered buffer. As in NCCL, it is deregistered and then unmapped.
pub struct Memory {
    pub region: Region,
    pub buffer: Buffer,
    on_gpu: bool,
}

impl Memory {
    /// GPU memory where the strict provider takes host memory for that, and else host memory.
    #[track_caller]
    pub fn new(comm: &Comm, len: usize) -> Self {
        Self::register(comm, Buffer::new(len).unwrap(), Self::kind()).unwrap()
    }

    pub fn kind() -> c_int {
        match std::env::var("STRICT_HMEM").as_deref() {
            Ok("host") => PTR_CUDA,
            _ => PTR_HOST,
        }
    }

    pub fn register(comm: &Comm, buffer: Buffer, kind: c_int) -> Result<Self> {
        // SAFETY: fields drop in order, so the buffer outlives the region.
        let region = unsafe { comm.register_raw(buffer.as_ptr().cast(), buffer.len(), kind) }?;
        Ok(Self {
            region,
            buffer,
            on_gpu: kind == PTR_CUDA,
        })
    }

    /// Puts message `id` at `offset`.
    pub fn write(&self, offset: usize, id: u64, len: usize) {
        self.buffer.write(offset, &pattern(id, len));
    }

    /// Asserts that message `id` is at `offset`.
    #[track_caller]
    pub fn check(&self, offset: usize, id: u64, len: usize) {
        let (found, expected) = (self.buffer.read(offset..offset + len), pattern(id, len));
        if found != expected {
            let first = found.iter().zip(&expected).position(|(a, b)| a != b);
            panic!("message {id:#x} of {len} bytes is wrong from byte {first:?}");
        }
    }
}

impl Deref for Memory {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

/// What both ends of a stream agree on.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Tells this stream's bytes from those of others.
    pub seed: u64,
    pub count: u64,
    /// The messages take these sizes in turn.
    pub sizes: &'static [usize],
    /// Requests in flight.
    pub window: usize,
}

impl Plan {
    /// Empty, eager, whole and striped messages.
    pub const MIXED: Self = Self::of(32, &[8, 0, 300 * KIB + 1, 1000, 70 * KIB, 4 * KIB, MIB, 3]);
    /// The cheapest stream that takes both the eager and the bulk path.
    pub const BRIEF: Self = Self::of(4, &[100, 160 * KIB]).window(2);

    pub const fn of(count: u64, sizes: &'static [usize]) -> Self {
        Self {
            seed: 0,
            count,
            sizes,
            window: 8,
        }
    }

    pub const fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub const fn count(self, count: u64) -> Self {
        Self { count, ..self }
    }

    pub const fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    #[track_caller]
    pub fn send(self, comm: &SendComm) -> Result<()> {
        finish(&mut [&mut Sender::new(comm, self)])
    }

    #[track_caller]
    pub fn receive(self, comm: &RecvComm) -> Result<()> {
        finish(&mut [&mut Receiver::new(comm, self)])
    }

    fn largest(&self) -> usize {
        self.sizes.iter().copied().max().unwrap()
    }

    fn memory(&self, comm: &Comm) -> Memory {
        Memory::new(comm, self.window * (self.largest() + GUARD.len()))
    }

    /// The offset, id and size of a message.
    fn message(&self, index: u64) -> (usize, u64, usize) {
        let offset = index as usize % self.window * (self.largest() + GUARD.len());
        let size = self.sizes[index as usize % self.sizes.len()];
        (offset, self.seed << 40 | index, size)
    }

    /// Every other round of sizes goes into receives that are larger than it needs.
    fn capacity(&self, index: u64) -> usize {
        match index as usize / self.sizes.len() % 2 {
            0 => self.message(index).2,
            _ => self.largest(),
        }
    }
}

/// One end of a stream. As NCCL does, it posts what it can and tests only its oldest request.
pub trait Flow {
    /// Returns whether anything moved.
    fn step(&mut self) -> Result<bool>;
    fn is_finished(&self) -> bool;
}

/// Steps `flows` in turn until all have finished.
#[track_caller]
pub fn finish(flows: &mut [&mut dyn Flow]) -> Result<()> {
    pump(flows, || false)
}

/// Steps `flows` in turn until all have finished or `enough` says so.
#[track_caller]
pub fn pump(flows: &mut [&mut dyn Flow], mut enough: impl FnMut() -> bool) -> Result<()> {
    let mut idle = Idle::default();
    while !flows.iter().all(|flow| flow.is_finished()) && !enough() {
        let mut moved = false;
        for flow in flows.iter_mut() {
            moved |= flow.step()?;
        }
        if moved {
            idle = Idle::default();
        } else {
            idle.pause();
        }
    }
    Ok(())
}

/// The requests in flight, oldest first.
#[derive(Default)]
struct Window<'comm>(VecDeque<Request<'comm>>);

impl<'comm> Window<'comm> {
    fn fill(
        &mut self,
        plan: Plan,
        posted: &mut u64,
        mut post: impl FnMut(u64) -> Result<Option<Request<'comm>>>,
    ) -> Result<()> {
        while *posted < plan.count
            && self.0.len() < plan.window
            && let Some(request) = post(*posted)?
        {
            self.0.push_back(request);
            *posted += 1;
        }
        Ok(())
    }

    /// Like NCCL, tests only the oldest.
    fn take_done(&mut self) -> Result<Option<Request<'comm>>> {
        let is_done = self.0.front_mut().map_or(Ok(false), Request::test)?;
        Ok(is_done.then(|| self.0.pop_front()).flatten())
    }
}

pub struct Sender<'comm> {
    pub plan: Plan,
    pub posted: u64,
    pub done: u64,
    pub memory: Memory,
    comm: &'comm SendComm,
    requests: Window<'comm>,
}

impl<'comm> Sender<'comm> {
    pub fn new(comm: &'comm SendComm, plan: Plan) -> Self {
        Self {
            plan,
            posted: 0,
            done: 0,
            memory: plan.memory(comm),
            comm,
            requests: Window::default(),
        }
    }

    /// Fills the window, and tests nothing.
    pub fn post(&mut self) -> Result<()> {
        self.requests.fill(self.plan, &mut self.posted, |index| {
            let (offset, id, size) = self.plan.message(index);
            self.memory.write(offset, id, size);
            self.comm.isend(self.memory.span(offset..offset + size))
        })
    }
}

impl Flow for Sender<'_> {
    fn step(&mut self) -> Result<bool> {
        self.post()?;
        let Some(oldest) = self.requests.take_done()? else {
            return Ok(false);
        };
        let (offset, _, size) = self.plan.message(self.done);
        assert_eq!(oldest.sizes(), [size as c_int], "send {}", self.done);
        // The buffer is ours again, so a plugin that still reads it delivers wrong bytes.
        self.memory.buffer.write(offset, &GUARD);
        (self.memory.buffer).write(offset + size.saturating_sub(GUARD.len()), &GUARD);
        self.done += 1;
        Ok(true)
    }

    fn is_finished(&self) -> bool {
        self.done == self.plan.count
    }
}

pub struct Receiver<'comm> {
    pub plan: Plan,
    pub posted: u64,
    pub done: u64,
    pub memory: Memory,
    comm: &'comm RecvComm,
    requests: Window<'comm>,
}

impl<'comm> Receiver<'comm> {
    pub fn new(comm: &'comm RecvComm, plan: Plan) -> Self {
        Self {
            plan,
            posted: 0,
            done: 0,
            memory: plan.memory(comm),
            comm,
            requests: Window::default(),
        }
    }

    /// Fills the window, and tests nothing.
    pub fn post(&mut self) -> Result<()> {
        self.requests.fill(self.plan, &mut self.posted, |index| {
            let (offset, _, size) = self.plan.message(index);
            self.memory.buffer.write(offset + size, &GUARD);
            let end = offset + self.plan.capacity(index);
            self.comm.irecv(&[self.memory.span(offset..end)])
        })
    }
}

impl Flow for Receiver<'_> {
    fn step(&mut self) -> Result<bool> {
        self.post()?;
        let Some(oldest) = self.requests.take_done()? else {
            return Ok(false);
        };
        let (offset, id, size) = self.plan.message(self.done);
        let end = offset + size;
        assert_eq!(oldest.sizes(), [size as c_int], "receive {}", self.done);
        if self.memory.on_gpu
            && size > 0
            && let Some(mut flush) = self.comm.iflush(&[self.memory.span(offset..end)])?
        {
            complete(&mut flush)?;
        }
        self.memory.check(offset, id, size);
        let after = self.memory.buffer.read(end..end + GUARD.len());
        assert_eq!(after, GUARD, "receive {} overran", self.done);
        self.done += 1;
        Ok(true)
    }

    fn is_finished(&self) -> bool {
        self.done == self.plan.count
    }
}
