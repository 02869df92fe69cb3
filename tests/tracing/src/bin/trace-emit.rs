//! Calls the tracer directly, for the events and teardowns that the plugin cannot be made to
//! produce at will.

use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Result, bail};
use ofi_tracing::{Config, Dimensions, Direction, Fields, Mark, Rail, Range, RangeFormat, Tracer};

const FIELDS: Fields = Fields {
    rail: 1,
    bytes: 3000,
    seq: 42,
};

fn main() -> Result<()> {
    ofi_tracing::log::install(Some(nccl_net_host::log::LOGGER));
    let mut config = Config::default();
    let devices = [["lo", "lo"].map(|nic| Rail { nic: nic.into() }).to_vec()];
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["every-event"] => {
            config.nvtx_trace_dimension = Dimensions {
                per_dev: true,
                per_comm: true,
            };
            config.sample_period = Some(Duration::from_secs(1));
            every_event(Tracer::start(&config, &devices)?);
        }
        ["many-titles"] => {
            config.nvtx_range_format = RangeFormat::Verbose;
            many_titles(&Tracer::start(&config, &devices)?);
        }
        ["sample", directory] => {
            config.sample_period = Some(Duration::from_millis(5));
            config.metrics_dir = Some(directory.into());
            let _tracer = Tracer::start(&config, &devices)?;
            io::read_to_string(io::stdin())?;
        }
        _ => bail!("usage: trace-emit every-event | many-titles | sample DIRECTORY"),
    }
    Ok(())
}

/// Each event twice. A range ends once on another thread, and once by the teardown.
fn every_event(tracer: Tracer) {
    let trace = tracer.comm(0, Direction::Send, "far,#:1");
    for &range in Range::ALL {
        let span = trace.begin(range, FIELDS);
        thread::scope(|scope| drop(scope.spawn(|| trace.end(span, FIELDS.bytes))));
    }
    for &mark in Mark::ALL.iter().filter(|&&mark| mark != Mark::Abandon) {
        trace.mark(mark, FIELDS);
        trace.mark(mark, FIELDS);
    }
    let open: Vec<_> = Range::ALL
        .iter()
        .map(|&range| trace.begin(range, FIELDS))
        .collect();
    drop(tracer);

    // None of this may reach the trace.
    trace.end(open[0], FIELDS.bytes);
    trace.begin(Range::Send, FIELDS);
    trace.mark(Mark::Stall, FIELDS);
    trace.close();
}

/// Two messages to each of 1500 peers.
fn many_titles(tracer: &Tracer) {
    for seq in 0..3000 {
        let trace = tracer.comm(0, Direction::Send, &format!("far:{}", seq / 2));
        trace.end(
            trace.begin(Range::Send, Fields { seq, ..FIELDS }),
            FIELDS.bytes,
        );
    }
}
