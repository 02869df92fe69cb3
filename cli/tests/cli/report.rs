//! `ofi-nccl report` on made-up exports, whose figures are known. `tests/tracing` gives it
//! real ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ofi_tracing_events::nvtx;
use rusqlite::{Connection, params};
use tempfile::TempDir;

use crate::{PROGRAM, assert_fails, stderr};

const MS: i64 = 1_000_000;
const MB: u32 = 1_000_000;

/// The export of one process, with one device.
struct Export {
    database: Connection,
    directory: TempDir,
    categories: u32,
}

/// A domain, and a category in it.
type Track = (usize, u32);

impl Export {
    fn new(host: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let database = Connection::open(directory.path().join("rank.sqlite")).unwrap();
        let schema = "PRAGMA synchronous = OFF;
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            CREATE TABLE TARGET_INFO_SYSTEM_ENV (name TEXT, value TEXT);
            CREATE TABLE TARGET_INFO_SESSION_START_TIME AS SELECT 1700000000000000000 AS utcEpochNs;
            CREATE TABLE ANALYSIS_DETAILS AS SELECT 5000000000 AS duration;
            CREATE TABLE NVTX_EVENTS (eventType, domainId, category, text, start, end, uint64Value,
                globalTid DEFAULT 0x7000007, textId)";
        database.execute_batch(schema).unwrap();
        let insert = "INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('Hostname', ?1)";
        database.execute(insert, [host]).unwrap();
        Self {
            database,
            directory,
            categories: 0,
        }
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("rank.sqlite")
    }

    fn add(&self, kind: i32, track: Track, text: &str, (start, end): (i64, i64), bytes: u32) {
        let insert = "INSERT INTO NVTX_EVENTS (eventType, domainId, category, text, start, end,
            uint64Value) VALUES (?, ?, ?, ?, ?, ?, ?)";
        let payload = nvtx::payload(5, bytes);
        let values = params![kind, track.0, track.1, text, start, end, payload];
        self.database.execute(insert, values).unwrap();
    }

    fn track(&mut self, rail: usize, peer: &str) -> Track {
        self.categories += 1;
        let track = (rail + 1, self.categories);
        self.add(75, track, &nvtx::device_domain(0, rail), (0, 0), 0);
        self.add(
            33,
            track,
            &format!("dev=0,rail={rail},nic=eth{rail},peer={peer}"),
            (0, 0),
            0,
        );
        track
    }

    /// Twenty stripes, one after the other, of a millisecond each.
    fn stream(&mut self, rail: usize, peer: &str, bytes: u32) -> Track {
        let track = self.track(rail, peer);
        for step in 0..20 {
            self.add(
                60,
                track,
                "Send_write_seg",
                (step * MS, (step + 1) * MS),
                bytes,
            );
        }
        track
    }

    fn mark(&self, track: Track, title: &str, time: i64, bytes: u32) {
        self.add(34, track, title, (time, time), bytes);
    }
}

fn run(files: &[&Path]) -> Output {
    Command::new(PROGRAM)
        .arg("report")
        .args(files)
        .output()
        .unwrap()
}

/// The report, with the padding of its tables removed.
#[track_caller]
fn report(files: &[&Path]) -> String {
    let output = run(files);
    assert!(output.status.success(), "{}", stderr(&output));
    let text = String::from_utf8(output.stdout).unwrap();
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n";
    text.lines().map(words).collect()
}

#[track_caller]
fn assert_verdict(files: &[&Path], verdict: &str) -> String {
    let text = report(files);
    assert_eq!(
        text.rsplit("\n\n").next().unwrap().trim_end(),
        verdict,
        "in:\n{text}"
    );
    text
}

const NO_OUTLIER: &str = "No outlier: no rail or peer stays below half the rate of the others.";

#[test]
fn a_slow_rail_is_named_though_its_latency_is_the_same() {
    let mut export = Export::new("a");
    export.stream(0, "b:1", MB);
    export.stream(1, "b:1", MB / 10);
    let verdict = "Slow rail: dev 0 rail 1 (eth1) on a moves 100 MB/s while busy, \
        10.0% of the 1.00 GB/s of its host's other rails.";
    // A file given twice counts once.
    let text = assert_verdict(&[&export.path(), &export.path()], verdict);
    let row =
        "dev 0 rail 1 (eth1) on a 2.00 MB 0 B 100 MB/s 100 MB/s 1.00 ms 1.00 ms 1.00 ms 0 0 0";
    assert!(text.contains(row), "{text}");
}

#[test]
fn queued_stripes_and_small_messages_do_not_make_a_rail_slow() {
    let mut export = Export::new("a");
    export.stream(0, "b:1", MB);
    let queued = export.track(1, "b:1");
    for step in 1..=20 {
        export.add(60, queued, "Send_write_seg", (0, step * MS), MB);
        export.add(
            60,
            queued,
            "Send_write_seg",
            (step * 50 * MS, (step + 1) * 50 * MS),
            8,
        );
    }
    let text = assert_verdict(&[&export.path()], NO_OUTLIER);
    assert!(
        text.contains(" 1.00 GB/s 20.0 ms 50.0 ms 50.0 ms "),
        "{text}"
    );
}

#[test]
fn one_cold_stripe_is_no_evidence_but_several_crawling_ones_are() {
    let mut export = Export::new("a");
    let (used, avoided) = (export.track(0, "b:1"), export.track(1, "b:1"));
    let stripe = |track, step, time| {
        export.add(
            60,
            track,
            "Send_write_seg",
            (step * MS, step * MS + time),
            MB / 10,
        );
    };
    (0..3000).for_each(|step| stripe(used, step, MS / 2));
    stripe(avoided, 0, 6 * MS);
    assert_verdict(&[&export.path()], NO_OUTLIER);
    (1..4).for_each(|step| stripe(avoided, 10 * step, 6 * MS));
    assert!(report(&[&export.path()]).contains("Slow rail: dev 0 rail 1 "));
}

#[test]
fn a_rail_that_gets_no_work_is_named() {
    let mut export = Export::new("a");
    export.track(0, "b:1");
    export.stream(1, "b:1", MB);
    let verdict = "Starved rail: dev 0 rail 0 (eth0) on a carried 0 B, \
        against 20.0 MB on its device's busiest rail.";
    assert_verdict(&[&export.path()], verdict);
}

#[test]
fn a_slow_peer_is_named_across_the_files_of_many_ranks() {
    let exports = ["a", "b"].map(|host| {
        let mut export = Export::new(host);
        for (peer, bytes) in [("c:1", MB), ("d:1", MB / 4), ("e:1", MB)] {
            export.stream(0, peer, bytes);
        }
        export
    });
    let verdict = "Slow peer: traffic to d:1 from a, b moves 250 MB/s while busy, \
        25.0% of the 1.00 GB/s of the other peers.";
    assert_verdict(&[&exports[0].path(), &exports[1].path()], verdict);
}

#[test]
fn the_standard_is_the_upper_median_of_the_others_with_enough_stripes() {
    let mut export = Export::new("a");
    for (peer, tenths) in [("b:1", 9), ("c:1", 1), ("d:1", 10), ("e:1", 8), ("f:1", 7)] {
        export.stream(0, peer, MB / 10 * tenths);
    }
    let brief = export.track(0, "g:1");
    export.add(60, brief, "Send_write_seg", (0, 10 * MS), 2 * MB);
    let verdict = "Slow peer: traffic to c:1 from a moves 100 MB/s while busy, \
        11.1% of the 900 MB/s of the other peers.\n\
        Slow peer: traffic to g:1 from a moves 200 MB/s while busy, \
        25.0% of the 800 MB/s of the other peers.";
    assert_verdict(&[&export.path()], verdict);
}

#[test]
fn a_failover_is_named_and_abandoned_bytes_are_not_counted() {
    let mut export = Export::new("a");
    export.stream(0, "b:1", MB);
    let failed = export.stream(1, "b:1", MB);
    export.add(60, failed, "Send_write_seg", (0, 40 * MS), MB);
    for (title, bytes) in [("Stall", 0), ("Failover", 0), ("Abandon", MB)] {
        export.mark(failed, title, 39 * MS, bytes);
    }
    export.add(60, failed, "Stall", (39 * MS, 39 * MS), 0);
    let verdict = "Failed rail: dev 0 rail 1 (eth1) on a was given up once.\n\
        Stalls: 1 of 1 were on traffic with b:1.";
    let text = assert_verdict(&[&export.path()], verdict);
    assert!(
        text.contains("(eth1) on a 20.0 MB 0 B 500 MB/s 500 MB/s "),
        "{text}"
    );
}

#[test]
fn a_stripe_that_outlasts_the_capture_moved_nothing() {
    let mut export = Export::new("a");
    let track = export.track(0, "b:1");
    export.add(60, track, "Send_write_seg", (4000 * MS, 4500 * MS), MB);
    export.add(60, track, "Send_write_seg", (4500 * MS, 5000 * MS), MB);
    let text = report(&[&export.path()]);
    assert!(
        text.contains("(eth0) on a 1.00 MB 0 B 1.00 MB/s 1.00 MB/s "),
        "{text}"
    );
}

#[test]
fn verbose_titles_need_no_category() {
    let export = Export::new("a");
    export.add(75, (1, 0), &nvtx::comm_domain(true, 1), (0, 0), 0);
    export.add(
        60,
        (1, 0),
        "Send_eager:#dev=3,rail=2,peer=b:1#",
        (0, MS),
        500,
    );
    export.add(
        60,
        (1, 0),
        "Send_eager:#peer=b:1,dev=3,rail=2#",
        (0, MS),
        400,
    );
    let text = report(&[&export.path()]);
    assert!(
        text.contains("\ndev 3 rail 2 (unknown) on a 900 B "),
        "{text}"
    );
    assert!(
        text.contains("\nb:1 900 B ") && text.contains("No outlier can be named"),
        "{text}"
    );
}

#[test]
fn nic_errors_that_rose_are_listed() {
    let mut export = Export::new("a");
    export.stream(0, "b:1", MB);
    export.add(75, (9, 0), nvtx::SAMPLES_DOMAIN, (0, 0), 0);
    for (counter, last) in [("rx_dropped", 12), ("tx_errors", 5), ("rx_bytes", 99)] {
        let title = format!("nic_counter:#nic=eth0,group=statistics,counter={counter}#");
        export.mark((9, 0), &title, MS, last);
        export.mark((9, 0), &title, 0, 5);
    }
    let text = report(&[&export.path()]);
    assert!(
        text.contains("rose by\nstatistics/rx_dropped of eth0 on a 7\n\n"),
        "{text}"
    );
}

#[test]
fn names_stay_text_on_the_page_and_the_terminal() {
    let mut export = Export::new("\"><img src=x>");
    export.stream(0, "<script>\x1b[2J", MB);
    export.stream(1, "<script>\x1b[2J", MB / 10);
    let page = export.directory.path().join("report.html");
    let text = report(&["--html".as_ref(), &page, &export.path()]);
    assert!(
        text.contains("<script>") && !text.contains('\x1b'),
        "{text}"
    );
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;script&gt;") && page.contains("&quot;&gt;&lt;img src=x&gt;"));
    assert!(!page.contains("<script") && !page.contains("<img"));
    assert_eq!(page.matches("<svg").count(), 3);
}

#[test]
fn other_files_get_a_message_that_says_how_to_make_the_right_one() {
    let mut export = Export::new("a");
    let other = |name| export.directory.path().join(name);
    fs::write(other("x.nsys-rep"), "NVIDIA Tegra Profiler Report").unwrap();
    Connection::open(other("x.db"))
        .unwrap()
        .execute("CREATE TABLE t (c)", [])
        .unwrap();
    fs::write(other("cut"), &fs::read(export.path()).unwrap()[..5000]).unwrap();
    for (name, cause) in [
        ("x.nsys-rep", "nsys export --type=sqlite"),
        ("x.db", "but not an export of nsys. Record one with"),
        ("cut", "cut is damaged or incomplete"),
        ("absent", "No such file"),
        ("", "is not a file"),
        ("rank.sqlite", "none of the plugin's events are in"),
    ] {
        assert_fails(&run(&[&other(name)]), cause);
    }

    export.stream(0, "b:1", MB);
    let (path, idle) = (export.path(), Export::new("b"));
    assert_fails(
        &run(&["--html".as_ref(), &idle.path(), &path]),
        "is a trace",
    );
    let output = run(&[&idle.path(), &path]);
    assert!(output.status.success() && stderr(&output).starts_with("warning: none of"));
}
