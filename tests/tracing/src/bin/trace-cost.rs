//! What tracing costs a stream of 8-byte messages on loopback. Run it from a release build of
//! the workspace, on an idle machine.

use std::env;
use std::ffi::c_void;
use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nccl_net_host::NcclResult;
use nccl_net_host::sys::profiler::{Action, Callback};
use ofi_tracing::{Config, Direction, Fields, Mark, Rail, Range, Tracer};
use ofi_tracing_tests::{built_beside, nsys};
use tempfile::TempDir;

const ROUNDS: usize = 15;
const BENCH: &str = "bench --only=bandwidth --sizes=8 --duration=0.3 --json";

/// The dimension, whether nsys is attached, and whether counters are on. The others are
/// compared with the first, so its repeat shows the noise.
const CASES: [(&str, bool, bool); 8] = [
    ("NONE", false, false),
    ("NONE", false, false),
    ("PER_DEV", false, false),
    ("PER_DEV", false, true),
    ("NONE", true, false),
    ("PER_DEV", true, false),
    ("PER_COMM", true, false),
    ("PER_DEV,PER_COMM", true, false),
];

fn main() -> Result<()> {
    // Each round runs every case, so that a drift in the machine's speed cancels out.
    let rounds: Vec<Vec<f64>> = (0..ROUNDS)
        .map(|_| CASES.into_iter().map(message_time).collect())
        .collect::<Result<_>>()?;
    println!("dimension         nsys   counters  ns/message  rate lost: median (quartiles)");
    for (index, (dimension, nsys, counters)) in CASES.into_iter().enumerate() {
        let [_, time, _] = quartiles(rounds.iter().map(|round| round[index]));
        let lost = rounds
            .iter()
            .map(|round| 100.0 * (1.0 - round[0] / round[index]));
        let [low, lost, high] = quartiles(lost);
        println!(
            "{dimension:17} {nsys:6} {counters:9} {time:10.0}  {lost:.1}% ({low:.1} to {high:.1})"
        );
    }

    let [_, message, _] = quartiles(rounds.iter().map(|round| round[0]));
    let idle: Vec<_> = (0..ROUNDS)
        .map(|_| idle_calls_time())
        .collect::<Result<_>>()?;
    let [_, idle, _] = quartiles(idle.into_iter());
    let share = 100.0 * idle / message;
    println!(
        "The calls of both ends, with nobody listening: {idle:.1} ns, {share:.2}% of a message"
    );
    Ok(())
}

/// In nanoseconds, through the built plugin.
fn message_time((dimension, attached, counters): (&str, bool, bool)) -> Result<f64> {
    let scratch = TempDir::new()?;
    let mut command = if attached {
        nsys(scratch.path())
    } else {
        Command::new("env")
    };
    command
        .arg(built_beside(&env::current_exe()?, "ofi-nccl"))
        .args(BENCH.split(' '));
    command
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("OFI_NCCL_NVTX_TRACE_DIMENSION", dimension);
    command.envs(counters.then_some(("OFI_NCCL_METRICS_DIR", scratch.path())));
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    // nsys prints around the report.
    let text = String::from_utf8(output.stdout)?;
    let json = text.find('{').zip(text.rfind('}')).context("no report")?;
    let report: serde_json::Value = serde_json::from_str(&text[json.0..=json.1])?;
    let rate = report["results"][0]["plugin"]["bytes_per_second"].as_f64();
    Ok(8e9 / rate.context("no rate in the report")?)
}

/// `NONE` makes these calls too, so only timing them alone shows what they cost.
fn idle_calls_time() -> Result<f64> {
    const MESSAGES: u32 = 5_000_000;
    /// What NCCL's callback does when it has no profiler.
    extern "C" fn unheard(
        _: *mut *mut c_void,
        _: Action,
        _: *mut c_void,
        _: i64,
        _: *mut c_void,
    ) -> NcclResult {
        NcclResult::SUCCESS
    }

    let tracer = Tracer::start(&Config::default(), &[vec![Rail { nic: "lo".into() }]])?;
    tracer.set_profiler(black_box(unheard as Callback));
    let trace = tracer.comm(0, Direction::Send, "peer:1");
    let trace = || black_box(&trace);
    let started = Instant::now();
    for seq in 0..MESSAGES {
        let fields = Fields {
            rail: 0,
            bytes: 8,
            seq,
        };
        let send = trace().begin_request(Range::Send, fields, black_box(1));
        let receive = trace().begin_request(Range::Recv, fields, black_box(1));
        let eager = trace().begin(Range::SendEager, fields);
        trace().mark(Mark::EagerRecv, fields);
        for span in [eager, send, receive] {
            trace().end(black_box(span), 8);
        }
    }
    Ok(started.elapsed().as_secs_f64() * 1e9 / f64::from(MESSAGES))
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
