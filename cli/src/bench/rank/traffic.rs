//! Latency and bandwidth between rank 0 and its partner.

use std::time::Instant;

use anyhow::Result;

use super::session::{Edge, Session};
use super::stream::{Streams, resident_buffer};
use crate::bench::job::Sample;

/// Past this much memory, the messages in flight share buffers.
const MAX_POOL: usize = 256 << 20;
/// Buffers start on their own cache lines, as NCCL's do.
const ALIGNMENT: usize = 128;

pub fn latency(session: &mut Session) -> Result<()> {
    let context = session.load()?;
    let outbound = Edge {
        from: 0,
        to: session.partner(),
    };
    let mut ends = session.connect(&context, &[session.inbound(), outbound])?;
    // The receive goes first, so that it is posted before its message is asked for.
    ends.sort_by_key(|end| end.sends());
    let serves = session.rank == 0;
    for &size in &session.plan.sizes {
        let stride = size.next_multiple_of(ALIGNMENT);
        let mut streams =
            Streams::new(&ends, &resident_buffer(stride * ends.len())?, session.plan)?;
        let mut exchange = |receive: bool, send: bool| {
            let place = |end, n| {
                (n == 0 && [receive, send][end]).then(|| end * stride..end * stride + size)
            };
            streams.pump(place, drop)
        };
        let round_trip = session.measure(|repeats| {
            let start = Instant::now();
            if serves {
                (0..repeats).try_for_each(|_| exchange(true, true))?;
            } else {
                (0..=repeats).try_for_each(|n| exchange(n < repeats, n > 0))?;
            }
            Ok(start.elapsed())
        });
        session.report(Sample::timed("latency", size, round_trip / 2.0))?;
    }
    Ok(())
}

/// Rank 0 receives, so the clock stops only when the last message has arrived.
pub fn bandwidth(session: &mut Session) -> Result<()> {
    let context = session.load()?;
    let plan = session.plan;
    let ends = session.connect(&context, &vec![session.inbound(); plan.connections])?;
    for &size in &plan.sizes {
        let stride = size.next_multiple_of(ALIGNMENT).max(ALIGNMENT);
        let slots = (ends.len() * plan.window).min((MAX_POOL / stride).max(1));
        let mut streams = Streams::new(&ends, &resident_buffer(slots * stride)?, plan)?;
        let per_window = session.measure(|windows| {
            let place = |end, n| {
                let offset = (end * plan.window + n % plan.window) % slots * stride;
                (n < windows * plan.window).then_some(offset..offset + size)
            };
            let start = Instant::now();
            streams.pump(place, drop)?;
            Ok(start.elapsed())
        });
        let per_message = per_window / (plan.window * plan.connections) as f64;
        session.report(Sample::timed("bandwidth", size, per_message).moving(size as f64))?;
    }
    Ok(())
}
