//! A child process that holds the plugin, and answers requests in lines of JSON.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use nccl_net_host::log::{self, Capture};
use nccl_net_host::{Context, Listener};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::PROBE_COMMAND;
use super::environment::Environment;
use super::exchange::{self, Pace};
use super::loading::Loaded;
use super::survey::{Survey, messages};

/// How long a process may take to start and load the plugin, which is slow on shared file systems.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Request {
    Load { library: String },
    Listen { device: i32 },
    Exchange { peer: Vec<u8>, pace: Pace },
}

pub struct Probe {
    process: Child,
    socket: BufReader<UnixStream>,
}

impl Probe {
    /// Starts a probe, with `changes` to the job's environment, and has it load `library`.
    pub fn load(
        environment: &Environment,
        library: &str,
        changes: &[(&str, String)],
    ) -> Result<Loaded> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        environment.apply(&mut command);
        if environment.get("NCCL_DEBUG").is_none() {
            // The warnings are in the report.
            command.env("NCCL_DEBUG", "NONE");
        }
        command.env("OFI_NCCL_ABORT_ON_ERROR", "off");
        command.envs(changes.iter().cloned()).arg(PROBE_COMMAND);
        command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
        let mut probe = Self {
            process: command.spawn().context("cannot start a process")?,
            socket: BufReader::new(socket),
        };
        // It holds the other end, and would hide the probe's death.
        drop(command);
        let request = Request::Load {
            library: library.into(),
        };
        let survey = probe.ask(&request, PATIENCE).map_err(|error| {
            let named = error.to_string().contains(library);
            if named {
                error
            } else {
                error.context(library.to_owned())
            }
        })?;
        Ok(Loaded { probe, survey })
    }

    /// The handle that the peer's [`Self::exchange`] takes.
    pub fn listen(&mut self, device: usize) -> Result<Vec<u8>> {
        let device = device.try_into()?;
        self.ask(&Request::Listen { device }, PATIENCE)
    }

    /// Sends to `peer` while it sends to our last listener. Returns the bytes received a second.
    pub fn exchange(&mut self, peer: Vec<u8>, pace: Pace) -> Result<f64> {
        self.ask(&Request::Exchange { peer, pace }, pace.limit())
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request, patience: Duration) -> Result<T> {
        let mut line = String::new();
        self.socket.get_ref().set_read_timeout(Some(patience))?;
        let read =
            send(self.socket.get_ref(), request).and_then(|()| self.socket.read_line(&mut line));
        match read {
            Ok(1..) => serde_json::from_str::<Result<T, String>>(&line)?.map_err(|e| anyhow!(e)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("a call into the plugin has not returned for {patience:?}")
            }
            _ => bail!("the plugin's process died ({})", self.process.wait()?),
        }
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // Left to exit by itself, the plugin removes its files.
        let _ = self.socket.get_ref().shutdown(std::net::Shutdown::Write);
        let _ = (self.socket.get_ref()).set_read_timeout(Some(Duration::from_secs(1)));
        let _ = self.socket.read_line(&mut String::new());
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// The probe's side, on the socket that is its stdin.
pub fn serve() -> Result<ExitCode> {
    // NCCL does the same, and plugins count on it.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut state = State::default();
    for line in BufReader::new(&socket).lines() {
        let log = Capture::start();
        let answer = state.answer(serde_json::from_str(&line?)?, &log);
        // A result code says little, so the plugin's own words go first.
        let explain = |error| {
            let warning = messages(&log, log::WARN).pop();
            warning.unwrap_or_else(|| format!("{error:#}"))
        };
        send(&socket, &answer.map_err(explain))?;
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Default)]
struct State {
    listening: Option<(i32, Listener)>,
    context: Option<Context>,
}

impl State {
    fn answer(&mut self, request: Request, log: &Capture) -> Result<Value> {
        let context = self.context.as_ref().context("the plugin has not started");
        Ok(match request {
            Request::Load { library } => {
                let survey;
                (survey, self.context) = Survey::take(&library, log)?;
                to_value(survey)?
            }
            Request::Listen { device } => {
                let (listener, handle) = context?.listen(device)?;
                self.listening = Some((device, listener));
                to_value(&handle[..])?
            }
            Request::Exchange { peer, pace } => {
                let (device, listener) = self.listening.take().context("nothing listens")?;
                let peer = peer[..].try_into()?;
                to_value(exchange::run(context?, device, &listener, peer, pace)?)?
            }
        })
    }
}
