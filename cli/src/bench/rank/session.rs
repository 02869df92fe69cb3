//! What the ranks do together: load the plugin, connect, and agree on how long to measure.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use nccl_net_host::rendezvous::Rendezvous;
use nccl_net_host::sys::HANDLE_MAXSIZE;
use nccl_net_host::{Context, Handle, Listener, Plugin};

use super::stream::{End, Poll, spin};
use crate::bench::args::Plan;
use crate::bench::job::{self, Event, Identity, Job, Sample};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Added to the timeout, so that a stalled transfer is reported before the ranks waiting on it.
const GRACE: Duration = Duration::from_secs(1);

/// A connection, by the ranks at its ends.
#[derive(Clone, Copy)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
}

/// Every rank must make the same calls in the same order.
pub struct Session<'a> {
    pub plan: &'a Plan,
    pub rank: usize,
    pub ranks: usize,
    job: &'a Job,
    group: Rendezvous,
    supervisor: &'a UnixStream,
    last_heartbeat: Instant,
}

impl<'a> Session<'a> {
    pub fn join(job: &'a Job, supervisor: &'a UnixStream) -> Result<Self> {
        let &Job {
            rank,
            ranks,
            ref plan,
            ..
        } = job;
        let timeout = plan.timeout + GRACE;
        let group = if rank == 0 {
            let listener = job.host.listen(0)?;
            job::send(supervisor, &Event::Listening(listener.local_addr()?.port()))?;
            Rendezvous::host(listener, ranks, timeout)?
        } else {
            Rendezvous::join((job.host.0.as_str(), job.port), rank, ranks, timeout)?
        };
        Ok(Self {
            plan,
            rank,
            ranks,
            job,
            group,
            supervisor,
            last_heartbeat: Instant::now(),
        })
    }

    /// Rank 0's partner in two-rank benchmarks: the last, as the likeliest to be on another host.
    pub fn partner(&self) -> usize {
        self.ranks - 1
    }

    /// The connection from the partner to rank 0.
    pub fn inbound(&self) -> Edge {
        Edge {
            from: self.partner(),
            to: 0,
        }
    }

    pub fn load(&mut self) -> Result<Context> {
        // SAFETY: running the library that the user named is this program's purpose.
        let plugin = unsafe { Plugin::load(&self.job.library, self.plan.table) }?;
        Ok(self.guard(|session| {
            let context = plugin
                .init()
                .context("the plugin did not start (NCCL_DEBUG=INFO shows more)")?;
            let (device, devices) = (i32::from(session.plan.device), context.devices()?);
            ensure!(
                device < devices,
                "there is no device {device}: the plugin has {devices}"
            );
            let device = context.properties(device)?.name;
            let identity = Identity {
                name: plugin.name(),
                table: plugin.version(),
                device,
            };
            job::send(session.supervisor, &Event::Loaded(identity))?;
            Ok(context)
        }))
    }

    /// Opens `edges` at once, and returns this rank's ends of them in order.
    pub fn connect(&mut self, context: &Context, edges: &[Edge]) -> Result<Vec<End>> {
        enum Step {
            Connecting(Handle),
            Accepting(Listener),
        }
        let device = self.plan.device.into();
        let inbound = edges.iter().filter(|edge| edge.to == self.rank);
        let listening = inbound
            .map(|_| context.listen(device))
            .collect::<Result<Vec<_>, _>>()?;
        let (listeners, handles): (Vec<_>, Vec<_>) = listening.into_iter().unzip();
        let gathered = self.all_gather(handles.as_flattened())?;
        let mut handles: Vec<_> = gathered
            .iter()
            .map(|bytes| bytes.as_chunks::<HANDLE_MAXSIZE>().0.iter())
            .collect();
        let mut listeners = listeners.into_iter();

        let mut pending = Vec::new();
        for edge in edges {
            let handle = handles[edge.to]
                .next()
                .context("a rank sent too few handles")?;
            if edge.from == self.rank {
                pending.push(Step::Connecting(*handle));
            } else if edge.to == self.rank {
                pending.extend(listeners.next().map(Step::Accepting));
            }
        }
        let mut ends: Vec<Option<End>> = pending.iter().map(|_| None).collect();
        self.guard(|session| {
            spin(session.plan.timeout, "connect and accept", || {
                let mut moved = false;
                for (step, end) in pending
                    .iter_mut()
                    .zip(&mut ends)
                    .filter(|(_, end)| end.is_none())
                {
                    *end = match step {
                        Step::Connecting(handle) => context.connect(device, handle)?.map(End::Send),
                        Step::Accepting(listener) => listener.accept()?.map(End::Recv),
                    };
                    moved |= end.is_some();
                }
                Ok(Poll {
                    moved,
                    done: ends.iter().all(Option::is_some),
                })
            })
        });
        Ok(ends.into_iter().flatten().collect())
    }

    /// Seconds per repeat. `run` makes as many repeats as it is told and returns the time that
    /// they took; the count grows until rank 0's time reaches the plan's duration.
    pub fn measure(&mut self, mut run: impl FnMut(usize) -> Result<Duration>) -> f64 {
        let target = self.plan.duration.as_secs_f64();
        let mut timed = |repeats| {
            self.guard(|session| -> Result<f64> {
                let seconds = run(repeats)?.as_secs_f64();
                let all = session.all_gather(&seconds.to_le_bytes())?;
                Ok(f64::from_le_bytes(all[0][..].try_into()?))
            })
        };
        // The first pass warms up, and brings the ranks into step.
        timed(1);
        let mut repeats = 1;
        loop {
            let seconds = timed(repeats);
            if seconds >= target {
                return seconds / repeats as f64;
            }
            repeats = (repeats as f64 * (1.2 * target / seconds).min(30.0)).ceil() as usize;
        }
    }

    /// Runs `body`, and ends the process on failure, before the caller's comms would be closed.
    pub fn guard<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> T {
        body(self).unwrap_or_else(|error| super::fail(self.supervisor, &error))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }

    pub fn report(&self, sample: Sample) -> Result<()> {
        job::send(self.supervisor, &Event::Measured(sample))
    }

    fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = self.group.all_gather(mine)?;
        if self.last_heartbeat.elapsed() > HEARTBEAT {
            self.last_heartbeat = Instant::now();
            job::send(self.supervisor, &Event::Alive)?;
        }
        Ok(all)
    }
}
