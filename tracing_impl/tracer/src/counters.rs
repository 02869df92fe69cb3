//! Totals and latency histograms by device, rail, peer and direction. They outlive their comms.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ofi_tracing_events::Role;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::Labels;
use crate::sampler::{Metric, Sample, Value};

/// The metrics of a series, in the order of [`Series::values`].
const MESSAGE_METRICS: [Metric; 3] = [
    Metric("messages", "Finished sends and receives"),
    Metric("message_bytes", "Bytes in finished sends and receives"),
    Metric(
        "message_latency_seconds",
        "Time from isend or irecv to completion",
    ),
];
const RAIL_METRICS: [Metric; 6] = [
    Metric("rail_transfers", "Stripes and eager messages carried"),
    Metric("rail_bytes", "Bytes carried"),
    Metric(
        "rail_latency_seconds",
        "Time from posting a transfer to its completion",
    ),
    Metric("retries", "Stripes sent again"),
    Metric("stalls", "Times that waiting work made no progress"),
    Metric("failovers", "Times that the rail was given up"),
];

#[derive(Default)]
pub(crate) struct Counters(Mutex<BTreeMap<Labels, Arc<Series>>>);

#[derive(Default)]
pub(crate) struct Series {
    finished: AtomicU64,
    bytes: AtomicU64,
    /// Absent until something is timed, so that idle and receiving rails add no buckets.
    latency: OnceLock<Histogram>,
    retries: AtomicU64,
    stalls: AtomicU64,
    failovers: AtomicU64,
}

impl Counters {
    pub fn series(&self, labels: Labels) -> Arc<Series> {
        self.0.lock().entry(labels).or_default().clone()
    }

    pub fn sample(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for (labels, series) in &*self.0.lock() {
            let of_rail = labels.iter().any(|(key, _)| *key == "rail");
            let metrics = if of_rail {
                &RAIL_METRICS[..]
            } else {
                &MESSAGE_METRICS
            };
            for (&metric, value) in metrics.iter().zip(series.values()) {
                let labels = labels.clone();
                samples.extend(value.map(|value| Sample {
                    metric,
                    labels,
                    value,
                }));
            }
        }
        samples
    }
}

impl Series {
    pub fn count(&self, role: Role, bytes: u32, started: Option<Instant>) {
        let events = match role {
            Role::Message | Role::Transfer | Role::Arrival => {
                self.bytes.fetch_add(bytes.into(), Ordering::Relaxed);
                &self.finished
            }
            Role::Retry => &self.retries,
            Role::Stall => &self.stalls,
            Role::Failover => &self.failovers,
            Role::Detail => return,
        };
        events.fetch_add(1, Ordering::Relaxed);
        if let Some(started) = started {
            // Powers of four, from 1 µs to 17 s.
            let new = || Histogram::new(exponential_buckets(1e-6, 4.0, 13));
            self.latency
                .get_or_init(new)
                .observe(started.elapsed().as_secs_f64());
        }
    }

    fn values(&self) -> [Option<Value>; 6] {
        let total = |cell: &AtomicU64| Some(Value::Counter(cell.load(Ordering::Relaxed)));
        [
            total(&self.finished),
            total(&self.bytes),
            self.latency.get().cloned().map(Value::Histogram),
            total(&self.retries),
            total(&self.stalls),
            total(&self.failovers),
        ]
    }
}
