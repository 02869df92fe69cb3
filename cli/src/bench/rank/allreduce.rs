//! A ring all-reduce that sums bytes, so any size will do, and checks every result on every rank.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nccl_net_host::Buffer;

use super::session::{Edge, Session};
use super::stream::{Streams, resident_buffer};
use crate::bench::job::Sample;

/// The most that one message carries: a step of NCCL's Simple protocol.
const SLICE: usize = 512 << 10;

pub fn run(session: &mut Session) -> Result<()> {
    let context = session.load()?;
    let (rank, ranks, plan) = (session.rank, session.ranks, session.plan);
    let ring = (0..ranks).map(|from| Edge {
        from,
        to: (from + 1) % ranks,
    });
    let edges: Vec<_> = ring.cycle().take(ranks * plan.connections).collect();
    let mut ends = session.connect(&context, &edges)?;
    ends.sort_by_key(|end| end.sends());

    for &size in &plan.sizes {
        let buffer = resident_buffer(size + size.div_ceil(ranks))?;
        let streams = Streams::new(&ends, &buffer, plan)?;
        let mut ring = Ring {
            rank,
            ranks,
            size,
            connections: plan.connections,
            buffer,
            streams,
        };
        let mut operands = Operands::new(rank, ranks, size);
        let seconds = session.measure(|repeats| {
            let mut elapsed = Duration::ZERO;
            for _ in 0..repeats {
                operands.deal(ring.data());
                let start = Instant::now();
                ring.all_reduce()?;
                elapsed += start.elapsed();
                operands.check(ring.data())?;
            }
            Ok(elapsed)
        });
        let bus_bytes = size as f64 * 2.0 * (ranks - 1) as f64 / ranks as f64;
        session.report(Sample::timed("allreduce", size, seconds).moving(bus_bytes))?;
    }
    Ok(())
}

struct Ring<'a> {
    rank: usize,
    ranks: usize,
    size: usize,
    connections: usize,
    /// The data, then room for one incoming chunk.
    buffer: Buffer,
    /// The ends from the previous rank, then those to the next.
    streams: Streams<'a>,
}

impl Ring<'_> {
    fn data(&mut self) -> &mut [u8] {
        // SAFETY: nothing is in flight between all-reduces.
        unsafe { self.buffer.slice(0..self.size) }
    }

    /// The chunk that starts out with the rank `behind` places before this one.
    fn chunk(&self, behind: usize) -> Range<usize> {
        let index = (self.rank + 2 * self.ranks - behind) % self.ranks;
        index * self.size / self.ranks..(index + 1) * self.size / self.ranks
    }

    /// Each step passes on the chunk that the last one received: summing for one lap, then copying.
    fn all_reduce(&mut self) -> Result<()> {
        for step in 0..2 * (self.ranks - 1) {
            let (outgoing, incoming) = (self.chunk(step), self.chunk(step + 1));
            let sums = step < self.ranks - 1;
            let landing = if sums {
                self.size..self.size + incoming.len()
            } else {
                incoming.clone()
            };
            let place = |end: usize, n: usize| {
                let chunk = if end < self.connections {
                    &landing
                } else {
                    &outgoing
                };
                slice_of(chunk, n * self.connections + end % self.connections)
            };
            self.streams.pump(place, |landed| {
                if sums {
                    let start = incoming.start + (landed.start - landing.start);
                    // SAFETY: this slice has landed, and the chunk that it joins is not in flight.
                    let (sum, addend) = unsafe {
                        (
                            self.buffer.slice(start..start + landed.len()),
                            self.buffer.slice(landed),
                        )
                    };
                    sum.iter_mut()
                        .zip(addend)
                        .for_each(|(sum, addend)| *sum = sum.wrapping_add(*addend));
                }
            })?;
        }
        Ok(())
    }
}

/// The nth message of `chunk`. An empty chunk is still one message.
fn slice_of(chunk: &Range<usize>, n: usize) -> Option<Range<usize>> {
    let start = chunk.start + n * SLICE;
    (n == 0 || start < chunk.end).then(|| start..chunk.end.min(start + SLICE))
}

/// Inputs that differ by rank, position and repeat, so that misplaced or stale bytes show.
struct Operands {
    input: Vec<u8>,
    sum: Vec<u8>,
    /// Rank 0 adds this to its input, and so it appears once in the sum.
    repeat: u8,
    adds_repeat: bool,
}

impl Operands {
    fn new(rank: usize, ranks: usize, size: usize) -> Self {
        // Rank r's input is noise(r + 1) - noise(r), so the sum is known without every input.
        let between = |low: usize, high: usize| {
            (0..size)
                .map(|at| noise(high, at).wrapping_sub(noise(low, at)))
                .collect()
        };
        Self {
            input: between(rank, rank + 1),
            sum: between(0, ranks),
            repeat: 0,
            adds_repeat: rank == 0,
        }
    }

    fn deal(&mut self, data: &mut [u8]) {
        self.repeat = self.repeat.wrapping_add(1);
        let extra = if self.adds_repeat { self.repeat } else { 0 };
        data.iter_mut()
            .zip(&self.input)
            .for_each(|(byte, input)| *byte = input.wrapping_add(extra));
    }

    fn check(&self, data: &[u8]) -> Result<()> {
        let pairs = || {
            data.iter()
                .zip(&self.sum)
                .map(|(&got, sum)| (got, sum.wrapping_add(self.repeat)))
        };
        // Without an early exit this pass vectorises.
        if pairs().fold(0, |differing, (got, expected)| differing | (got ^ expected)) != 0
            && let Some((at, (got, expected))) = pairs()
                .enumerate()
                .find(|(_, (got, expected))| got != expected)
        {
            bail!(
                "wrong result from an all-reduce of {} bytes: byte {at} is {got}, not {expected}",
                data.len()
            );
        }
        Ok(())
    }
}

fn noise(seed: usize, at: usize) -> u8 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = ((seed as u64) << 32 | at as u64).wrapping_mul(GOLDEN);
    ((mixed ^ mixed >> 32).wrapping_mul(GOLDEN) >> 56) as u8
}
