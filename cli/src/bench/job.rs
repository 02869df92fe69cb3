//! What a supervisor and the rank processes that it starts say to each other, as lines of JSON.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::args::{Benchmark, Plan};
use crate::launcher::Host;

/// The work of one set of fresh processes, which inherit no memory or state from the last.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    pub benchmark: Benchmark,
    /// How many to open, for [`Benchmark::Comms`].
    pub comms: usize,
}

impl Plan {
    pub fn cases(&self) -> Vec<Case> {
        let all = Benchmark::value_variants().iter();
        let chosen = all.filter(|benchmark| self.only.is_empty() || self.only.contains(benchmark));
        let cases = chosen.flat_map(|&benchmark| {
            let counts = if benchmark == Benchmark::Comms {
                &self.comms[..]
            } else {
                &[0]
            };
            counts.iter().map(move |&comms| Case { benchmark, comms })
        });
        cases.collect()
    }
}

/// All that a rank process is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub library: PathBuf,
    pub plan: Plan,
    pub case: Case,
    pub rank: usize,
    pub ranks: usize,
    /// Where the ranks meet. Rank 0 chooses the port, and reports it.
    pub host: Host,
    pub port: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Listening(u16),
    /// The rank is making progress.
    Alive,
    Loaded(Identity),
    Measured(Sample),
    Finished,
    Failed(String),
}

/// What a library says that it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub table: u32,
    pub device: String,
}

/// One figure. Each is a cost, so less is better.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub metric: Metric,
    pub value: f64,
    /// The bytes that `value` seconds moved, where a rate makes sense.
    pub moved: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    pub unit: Unit,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comms: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Seconds,
    Bytes,
}

impl Sample {
    pub fn new(name: &str, value: f64, unit: Unit) -> Self {
        Self {
            metric: Metric {
                name: name.into(),
                unit,
                size: None,
                comms: None,
            },
            value,
            moved: None,
        }
    }

    /// The time for one message or buffer of `size` bytes.
    pub fn timed(name: &str, size: usize, seconds: f64) -> Self {
        let mut sample = Self::new(name, seconds, Unit::Seconds);
        sample.metric.size = Some(size);
        sample
    }

    pub fn moving(self, bytes: f64) -> Self {
        Self {
            moved: Some(bytes),
            ..self
        }
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}
