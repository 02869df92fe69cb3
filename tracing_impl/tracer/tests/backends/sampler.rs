use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nccl_net_host::log::WARN;
use ofi_tracing::{Config, Direction, Mark, Range, Tracer};
use tempfile::TempDir;

use crate::{capture_log, device, on};

/// A sysfs and a metrics directory.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn config(&self) -> Config {
        Config {
            sample_period: Some(Duration::from_millis(2)),
            metrics_dir: Some(self.0.path().join("metrics")),
            sysfs_root: self.0.path().to_owned(),
            ..Config::default()
        }
    }

    fn start(&self, nics: &[&str]) -> Tracer {
        Tracer::start(&self.config(), &[device(nics)]).unwrap()
    }

    /// Replaces the file in one step, as sysfs would.
    fn put(&self, path: &str, contents: &str) {
        let (draft, path) = (self.0.path().join("draft"), self.0.path().join(path));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, path).unwrap();
    }

    fn file(&self, owner: impl std::fmt::Display) -> PathBuf {
        let name = format!("metrics/ofi-nccl@{}@{owner}.prom", host());
        self.0.path().join(name)
    }
}

fn host() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// The value of the one line of `metric` that has every one of `labels`.
fn value(file: &Path, metric: &str, labels: &[&str]) -> Option<f64> {
    let text = fs::read_to_string(file).ok()?;
    assert!(text.ends_with("# EOF\n"), "a partial file: {text}");
    let prefix = format!("ofi_nccl_{metric}{{");
    let mut lines = text.lines().filter(|line| {
        line.starts_with(&prefix) && labels.iter().all(|label| line.contains(label))
    });
    let line = lines.next()?;
    assert_eq!(lines.next(), None);
    Some(line.rsplit_once(' ')?.1.parse().unwrap())
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to hold");
        std::thread::yield_now();
    }
}

#[test]
fn counters_hold_what_moved_by_rail_and_peer_after_the_comms_close() {
    let node = Node::new();
    let tracer = node.start(&["a", "b"]);
    for _ in 0..2 {
        let trace = tracer.comm(0, Direction::Send, "far:1");
        let message = trace.begin(Range::Send, on(0, 300));
        trace.end(trace.begin(Range::SendWriteSeg, on(0, 100)), 100);
        trace.abandon(trace.begin(Range::SendWriteSeg, on(1, 200)));
        for mark in [Mark::Stall, Mark::Stall, Mark::Stall, Mark::Failover] {
            trace.mark(mark, on(1, 0));
        }
        trace.mark(Mark::Retry, on(0, 200));
        trace.end(trace.begin(Range::SendWriteSeg, on(0, 200)), 200);
        trace.end(message, 300);
    }
    let trace = tracer.comm(0, Direction::Recv, "od\"d\n:2");
    trace.mark(Mark::EagerRecv, on(1, 7));
    trace.end(trace.begin(Range::Recv, on(0, 4096)), 7);
    trace.begin(Range::Recv, on(0, 4096));
    drop(tracer);

    let (far, odd) = (
        r#"peer="far:1",direction="send""#,
        r#"peer="od\"d\n:2",direction="recv""#,
    );
    let (a, b) = (r#"dev="0",rail="0",nic="a""#, r#"dev="0",rail="1",nic="b""#);
    let file = node.file(std::process::id());
    for (metric, labels, expected) in [
        ("messages_total", &[far][..], 2.0),
        ("message_bytes_total", &[far], 600.0),
        ("message_latency_seconds_count", &[far], 2.0),
        ("rail_bytes_total", &[far, a], 600.0),
        ("rail_bytes_total", &[far, b], 0.0),
        ("rail_transfers_total", &[far, a], 4.0),
        ("rail_latency_seconds_bucket", &[far, a, "+Inf"], 4.0),
        ("retries_total", &[far, a], 2.0),
        ("stalls_total", &[far, b], 6.0),
        ("failovers_total", &[far, b], 2.0),
        ("messages_total", &[odd], 1.0),
        ("message_bytes_total", &[odd], 7.0),
        ("rail_bytes_total", &[odd, b], 7.0),
    ] {
        assert_eq!(
            value(&file, metric, labels),
            Some(expected),
            "{metric} {labels:?}"
        );
    }
}

#[test]
fn every_kind_of_nic_is_read_and_what_is_unreadable_is_reported_once() {
    let node = Node::new();
    node.put("class/net/eth7/statistics/rx_bytes", "1\n");
    node.put("class/net/eth7/statistics/garbled", "N/A (no PMA)\n");
    node.put(
        "class/infiniband/rdmap7/ports/1/hw_counters/rx_drops",
        "2\n",
    );
    node.put(
        "class/infiniband/rdmap7/ports/1/hw_counters/lifespan",
        "10\n",
    );
    node.put(
        "class/infiniband/rdmap7/ports/1/counters/port_xmit_wait",
        "3\n",
    );
    node.put("class/infiniband/rdmap7/hw_counters/submitted_cmds", "4\n");
    node.put(
        "class/cxi/cxi7/device/telemetry/pct_spt_timeouts",
        "5@1700000000.123456789\n",
    );
    let log = capture_log();
    let tracer = node.start(&["eth7", "rdmap7", "cxi7", "absent7"]);

    let counter = |name| value(&node.file("node"), "nic_counter", &[name]);
    // Several samples, each of which meets the unreadable counters again.
    for bytes in [1, 20, 300] {
        node.put("class/net/eth7/statistics/rx_bytes", &bytes.to_string());
        eventually(|| counter("rx_bytes") == Some(bytes.into()));
    }
    drop(tracer);
    let names = [
        "rx_drops",
        "port_xmit_wait",
        "submitted_cmds",
        "pct_spt_timeouts",
    ];
    assert_eq!(names.map(counter), [2.0, 3.0, 4.0, 5.0].map(Some));
    assert_eq!(["garbled", "lifespan"].map(counter), [None; 2]);
    let warnings = |about| {
        log.at(WARN)
            .iter()
            .filter(|line| line.contains(about))
            .count()
    };
    assert_eq!(["garbled", "absent7"].map(warnings), [1, 1]);
}

#[test]
fn only_this_nodes_long_dead_files_are_removed() {
    let node = Node::new();
    fs::create_dir(node.0.path().join("metrics")).unwrap();
    let elsewhere = node
        .0
        .path()
        .join(format!("metrics/ofi-nccl@{}-2@1.prom", host()));
    let (dead, recent) = (node.file(u32::MAX), node.file(u32::MAX - 1));
    for (path, age) in [(&dead, 3600), (&elsewhere, 3600), (&recent, 60)] {
        let written = SystemTime::now() - Duration::from_secs(age);
        File::create(path).unwrap().set_modified(written).unwrap();
    }
    let tracer = node.start(&[]);
    eventually(|| !dead.exists());
    drop(tracer);
    assert!(elsewhere.exists() && recent.exists());
}

#[test]
fn a_directory_that_cannot_be_written_fails_the_start() {
    let node = Node::new();
    node.put("metrics", "a file");
    let error = Tracer::start(&node.config(), &[]).unwrap_err().to_string();
    let path = node.0.path().join("metrics");
    assert!(
        error.starts_with(&format!("cannot write metrics in {}: ", path.display())),
        "{error}"
    );
}
