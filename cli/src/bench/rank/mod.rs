//! One rank of one case: the only process that loads a plugin.

mod allreduce;
mod costs;
mod session;
mod stream;
mod traffic;

use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::args::Benchmark;
use super::job::{self, Event, Job};
use session::Session;
pub use stream::{Poll, spin};

/// Reads a job from the socket on stdin, and answers there with events.
pub fn run() -> Result<ExitCode> {
    // SAFETY: this only asks for a signal, so that a killed supervisor leaves no rank spinning.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let supervisor = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let line = BufReader::new(&supervisor)
        .lines()
        .next()
        .context("no job was given")??;
    if let Err(error) = work(&serde_json::from_str(&line)?, &supervisor) {
        fail(&supervisor, &error);
    }
    job::send(&supervisor, &Event::Finished)?;
    Ok(ExitCode::SUCCESS)
}

fn work(job: &Job, supervisor: &UnixStream) -> Result<()> {
    let session = &mut Session::join(job, supervisor)?;
    match job.case.benchmark {
        Benchmark::Latency => traffic::latency(session),
        Benchmark::Bandwidth => traffic::bandwidth(session),
        Benchmark::Allreduce => allreduce::run(session),
        Benchmark::Idle => costs::idle(session),
        Benchmark::Startup => costs::startup(session),
        Benchmark::Comms => costs::comms(session, job.case.comms),
        Benchmark::Register => costs::register(session),
    }
}

/// Reports `error` and exits with no clean-up, which could crash or block a failed plugin.
fn fail(supervisor: &UnixStream, error: &anyhow::Error) -> ! {
    let _ = job::send(supervisor, &Event::Failed(format!("{error:#}")));
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}
