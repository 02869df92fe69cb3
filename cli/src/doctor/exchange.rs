//! A checked, timed stream in each direction between two probes, or from one to itself.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nccl_net_host::{Buffer, Context, Handle, Listener, RecvComm, Region, Request, SendComm};
use serde::{Deserialize, Serialize};

use crate::bench::{Poll, spin};

/// The size of NCCL's ring steps.
const MESSAGE: usize = 512 << 10;
const WINDOW: usize = 4;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pace {
    /// How long to send for.
    pub duration: Duration,
    /// How long nothing may move.
    pub timeout: Duration,
}

impl Pace {
    /// More than an exchange takes if it connects, and moves each window, just in time.
    pub fn limit(self) -> Duration {
        self.duration + self.timeout * (2 * WINDOW as u32 + 2) + Duration::from_secs(10)
    }
}

/// Returns the bytes received a second.
pub fn run(
    context: &Context,
    device: i32,
    listener: &Listener,
    mut peer: Handle,
    pace: Pace,
) -> Result<f64> {
    let pattern: Vec<_> = (1..=251).cycle().take(MESSAGE).collect();
    let (source, sink) = (Buffer::new(MESSAGE)?, Buffer::new(WINDOW * MESSAGE)?);
    source.write(0, &pattern);
    sink.fill(0);

    let (mut sender, mut receiver) = (None, None);
    spin(pace.timeout, "connecting", || {
        if sender.is_none() {
            sender = context.connect(device, &mut peer)?;
        }
        if receiver.is_none() {
            receiver = listener.accept()?;
        }
        let done = sender.is_some() && receiver.is_some();
        Ok(Poll { moved: false, done })
    })?;
    let (sender, receiver) = sender.zip(receiver).expect("both are connected");
    // After a failure they stay open, since closing could wait for the peer.
    let regions = ManuallyDrop::new((sender.register(&source)?, receiver.register(&sink)?));
    let rate = stream((&sender, &regions.0), (&receiver, &regions.1), pace)?;
    drop(ManuallyDrop::into_inner(regions));

    let received = sink.read(0..sink.len());
    let intact = received.chunks(MESSAGE).all(|message| message == pattern);
    ensure!(intact, "the bytes received are not those sent");
    Ok(rate)
}

/// The sender ends with a window of empty messages, which use up the receives still posted.
fn stream(
    (sender, source): (&SendComm, &Region),
    (receiver, sink): (&RecvComm, &Region),
    pace: Pace,
) -> Result<f64> {
    let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
    let (mut sent, mut empty_sent, mut posted, mut empty_received) = (0, 0, 0, 0);
    let (start, mut bytes, mut elapsed) = (Instant::now(), 0, Duration::ZERO);
    spin(pace.timeout, "the transfer", || {
        while receives.len() + empty_received < WINDOW
            && let slot = posted % WINDOW * MESSAGE
            && let Some(request) = receiver.irecv(&[sink.span(slot..slot + MESSAGE)])?
        {
            receives.push_back(request);
            posted += 1;
        }
        while sends.len() < WINDOW
            && empty_sent < WINDOW
            && let empty = (sent >= WINDOW && start.elapsed() >= pace.duration)
            && let Some(request) = sender.isend(source.span(0..if empty { 0 } else { MESSAGE }))?
        {
            sends.push_back(request);
            sent += 1;
            empty_sent += usize::from(empty);
        }
        let received = finished(&mut receives)?;
        match received {
            None => {}
            Some(0) => empty_received += 1,
            Some(size) => (bytes, elapsed) = (bytes + size, start.elapsed()),
        }
        Ok(Poll {
            moved: finished(&mut sends)?.or(received).is_some(),
            done: empty_received == WINDOW && empty_sent == WINDOW && sends.is_empty(),
        })
    })?;
    Ok(bytes as f64 / elapsed.as_secs_f64())
}

/// Removes the oldest request if it is done, and gives its size.
fn finished(requests: &mut VecDeque<Request>) -> Result<Option<usize>> {
    let done = requests.front_mut().map_or(Ok(false), Request::test)?;
    let oldest = done.then(|| requests.pop_front()).flatten();
    Ok(oldest.map(|request| request.sizes()[0] as usize))
}
