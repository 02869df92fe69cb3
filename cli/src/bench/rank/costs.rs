//! What a plugin costs besides moving bytes, as rank 0 sees it.

use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use nccl_net_host::{Buffer, Context};

use super::session::{Edge, Session};
use super::stream::{End, Poll, Streams, resident_buffer, spin};
use crate::bench::job::{Sample, Unit};

/// NCCL's sweep tests one receive on each channel.
const IDLE_RECEIVES: usize = 32;
/// A step of NCCL's Simple protocol.
const IDLE_RECEIVE_SIZE: usize = 512 << 10;
const GREETING_SIZE: usize = 8;
/// Handshakes under way at once, which bounds the listeners open.
const BATCH: usize = 64;

pub fn idle(session: &mut Session) -> Result<()> {
    let context = session.load()?;
    let ends = session.connect(&context, &[session.inbound(); IDLE_RECEIVES])?;
    let buffer = resident_buffer(IDLE_RECEIVE_SIZE)?;
    let regions = ends
        .iter()
        .map(|end| end.register(&buffer))
        .collect::<Result<Vec<_>>>()?;
    let timeout = session.plan.timeout;
    let mut requests = Vec::new();
    let post_all = |requests: &mut Vec<_>| {
        spin(timeout, "posting", || {
            let next = requests.len();
            if let Some(end) = ends.get(next) {
                requests.extend(end.post(&regions[next], 0..IDLE_RECEIVE_SIZE)?);
            }
            Ok(Poll {
                moved: requests.len() > next,
                done: requests.len() == ends.len(),
            })
        })
    };
    session.guard(|session| {
        if session.rank == 0 {
            post_all(&mut requests)?;
        }
        let sweep = session.measure(|sweeps| {
            let start = Instant::now();
            for _ in 0..sweeps {
                for request in &mut requests {
                    ensure!(
                        !request.test()?,
                        "a receive completed that nobody had sent to"
                    );
                }
            }
            Ok(start.elapsed())
        });
        // Answer the receives, since not every plugin can close with requests in flight.
        post_all(&mut requests)?;
        spin(timeout, "transfers", || {
            let done = requests
                .iter_mut()
                .try_fold(true, |all, request| request.test().map(|done| all && done))?;
            Ok(Poll { moved: false, done })
        })?;
        session.barrier()?;
        session.report(Sample::new("idle-sweep", sweep, Unit::Seconds))
    });
    Ok(())
}

pub fn startup(session: &mut Session) -> Result<()> {
    let buffer = resident_buffer(GREETING_SIZE)?;
    session.barrier()?;
    let (before, start) = (resident_bytes()?, Instant::now());
    let context = session.load()?;
    let loading = start.elapsed();
    let (loaded, start) = (resident_bytes()?, Instant::now());
    let _ends = open_and_greet(session, &context, &[session.inbound()], &buffer)?;
    let seconds = (loading + start.elapsed()).as_secs_f64();
    let after = resident_bytes()?;
    session.report(Sample::new("startup-time", seconds, Unit::Seconds))?;
    session.report(Sample::new(
        "startup-memory",
        growth(before, after),
        Unit::Bytes,
    ))?;
    session.report(Sample::new(
        "first-connection-memory",
        growth(loaded, after),
        Unit::Bytes,
    ))
}

/// Rank 0 opens `count` comms after its first, going round the other ranks, and changing
/// direction on each lap.
pub fn comms(session: &mut Session, count: usize) -> Result<()> {
    let context = session.load()?;
    let buffer = resident_buffer(GREETING_SIZE)?;
    let peers = session.ranks - 1;
    let edge = |n: usize| match (1 + n % peers, n / peers % 2) {
        (peer, 0) => Edge { from: 0, to: peer },
        (peer, _) => Edge { from: peer, to: 0 },
    };
    let edges: Vec<_> = (0..count).map(edge).collect();
    let mut ends = open_and_greet(session, &context, &[session.inbound()], &buffer)?;

    let (before, start) = (resident_bytes()?, Instant::now());
    for batch in edges.chunks(BATCH) {
        ends.extend(open_and_greet(session, &context, batch, &buffer)?);
    }
    let seconds = start.elapsed().as_secs_f64();
    let bytes = growth(before, resident_bytes()?);
    for (name, total, unit) in [
        ("time-per-comm", seconds, Unit::Seconds),
        ("memory-per-comm", bytes, Unit::Bytes),
    ] {
        let mut sample = Sample::new(name, total / count as f64, unit);
        sample.metric.comms = Some(count);
        session.report(sample)?;
    }
    session.barrier()
}

pub fn register(session: &mut Session) -> Result<()> {
    let context = session.load()?;
    let ends = open_and_greet(
        session,
        &context,
        &[session.inbound()],
        &resident_buffer(GREETING_SIZE)?,
    )?;
    let end = ends.first().filter(|_| session.rank == 0);
    // NCCL never registers an empty buffer.
    for &size in session.plan.sizes.iter().filter(|&&size| size > 0) {
        let buffer = resident_buffer(end.map_or(0, |_| size))?;
        let seconds = session.measure(|repeats| {
            let start = Instant::now();
            if let Some(end) = end {
                for _ in 0..repeats {
                    end.register(&buffer)?.deregister()?;
                }
            }
            Ok(start.elapsed())
        });
        session.report(Sample::timed("register", size, seconds))?;
    }
    Ok(())
}

/// Connects and carries one message on each edge, so that set-up put off until then counts too.
fn open_and_greet(
    session: &mut Session,
    context: &Context,
    edges: &[Edge],
    buffer: &Buffer,
) -> Result<Vec<End>> {
    let ends = session.connect(context, edges)?;
    let mut streams = Streams::new(&ends, buffer, session.plan)?;
    session.guard(|session| {
        streams.pump(|_, n| (n == 0).then_some(0..GREETING_SIZE), drop)?;
        session.barrier()
    });
    drop(streams);
    Ok(ends)
}

fn growth(before: u64, after: u64) -> f64 {
    after.saturating_sub(before) as f64
}

/// Exact, unlike the counters behind `/proc/self/statm`.
fn resident_bytes() -> Result<u64> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let kib = rollup
        .lines()
        .find_map(|line| line.strip_prefix("Rss:")?.strip_suffix("kB"));
    Ok(kib
        .context("/proc/self/smaps_rollup has no Rss line")?
        .trim()
        .parse::<u64>()?
        << 10)
}
