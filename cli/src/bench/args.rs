//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use nccl_net_host::{VERSIONS, sys};
use serde::{Deserialize, Serialize};

use crate::launcher::Launch;

#[derive(clap::Args)]
pub struct Args {
    /// The library to measure [default: the plugin that came with this program]
    #[arg(long, value_name = "LIB")]
    pub plugin: Option<PathBuf>,
    /// A second library, run in turn with the first and compared with it
    #[arg(long, value_name = "LIB")]
    pub baseline: Option<PathBuf>,
    #[command(flatten)]
    pub plan: Plan,
    #[command(flatten)]
    pub launch: Launch,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

/// What to measure. Every rank of a run must have the same plan.
#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The benchmarks to run, separated by commas [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = benchmark,
        long_help = benchmarks_help())]
    pub only: Vec<Benchmark>,
    /// Message sizes, separated by commas; K, M and G are powers of 1024
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size,
        default_value = "8,1K,16K,128K,1M,16M")]
    pub sizes: Vec<usize>,
    /// Messages in flight on each connection
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = within(1, sys::MAX_REQUESTS))]
    pub window: usize,
    /// Parallel connections, for bandwidth and allreduce
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, 1024))]
    pub connections: usize,
    /// Numbers of comms for the comms benchmark, separated by commas
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = count_of_comms,
        default_value = "100")]
    pub comms: Vec<usize>,
    /// Runs of each benchmark, whose median is reported [default: 1, or 5 with --baseline]
    #[arg(long, value_name = "N", value_parser = within(1, 1000))]
    pub rounds: Option<usize>,
    /// The least time to repeat each measurement for
    #[arg(long, value_name = "SECONDS", default_value = "0.1", value_parser = seconds)]
    pub duration: Duration,
    /// Give up on a rank or a measurement after this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
    /// The plugin's device to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: u16,
    /// The ncclNet table version to call [default: the library's newest]
    #[arg(long, value_name = "VERSION", value_parser = version)]
    pub table: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Benchmark {
    /// One-way time of a message, from a ping-pong
    Latency,
    /// Time per message of a one-way stream
    Bandwidth,
    /// A ring all-reduce over all ranks, with every result checked
    #[value(alias = "all-reduce")]
    Allreduce,
    /// One sweep of `test` over 32 receives that nobody answers
    Idle,
    /// Time and resident memory from loading to the first message
    Startup,
    /// Time and resident memory for each further comm
    Comms,
    /// Registering and deregistering a buffer
    Register,
}

const MAX_COMMS: usize = 100_000;
const MAX_SECONDS: f64 = 86_400.0;

fn within(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    (least as u64..=most as u64).into()
}

fn benchmarks_help() -> String {
    let values = Benchmark::value_variants()
        .iter()
        .filter_map(Benchmark::to_possible_value);
    let lines = values.map(|value| {
        format!(
            "\n  {:10} {}",
            value.get_name(),
            value.get_help().cloned().unwrap_or_default()
        )
    });
    format!(
        "The benchmarks to run, separated by commas [default: all]{}",
        lines.collect::<String>()
    )
}

fn benchmark(text: &str) -> Result<Benchmark, String> {
    Benchmark::from_str(text.trim(), true).map_err(|_| {
        let names: Vec<_> = Benchmark::value_variants()
            .iter()
            .map(Benchmark::to_string)
            .collect();
        format!("choose from {}", names.join(", "))
    })
}

impl std::fmt::Display for Benchmark {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

fn size(text: &str) -> Result<usize, &'static str> {
    match parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
    {
        Ok(size) if size <= sys::MAX_NET_SIZE as u64 => Ok(size as usize),
        _ => Err("expected a size from 0 to 1G, such as 0, 1021, 64K or 16MiB"),
    }
}

fn count_of_comms(text: &str) -> Result<usize, String> {
    let count = text
        .trim()
        .parse()
        .ok()
        .filter(|count| (1..=MAX_COMMS).contains(count));
    count.ok_or(format!("expected a number from 1 to {MAX_COMMS}"))
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let seconds = number.filter(|seconds| (1e-6..=MAX_SECONDS).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or(format!("expected seconds, above 0 and up to {MAX_SECONDS}"))
}

fn version(text: &str) -> Result<u32, String> {
    let number = text.trim().trim_start_matches(['v', 'V']).parse().ok();
    let version = number.filter(|version| VERSIONS.contains(version));
    version.ok_or(format!(
        "expected a version from {} to {}",
        VERSIONS.start(),
        VERSIONS.end()
    ))
}
