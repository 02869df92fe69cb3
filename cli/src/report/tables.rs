//! The report's tables, which the terminal and the page share.

use comfy_table::{CellAlignment, presets};
use ofi_tracing_events::{Range, Role};

use super::summary::{Bulk, Group, Summary, percentile};
use super::verdict::Verdict;

/// Parts of the names of NIC counters that should stay still.
const TROUBLE: [&str; 9] = [
    "err",
    "drop",
    "discard",
    "retr",
    "timeout",
    "pause",
    "rnr",
    "nack",
    "unresponsive",
];

pub struct Table {
    pub title: &'static str,
    pub header: Vec<&'static str>,
    /// Whether the row is blamed, and its cells. The first is a name, and the rest are numbers.
    pub rows: Vec<(bool, Vec<String>)>,
}

pub fn tables(summary: &Summary, verdict: &Verdict) -> Vec<Table> {
    let all = [
        rails(summary, verdict),
        peers(summary, verdict),
        nic_trouble(summary),
    ];
    all.into_iter()
        .filter(|table| !table.rows.is_empty())
        .collect()
}

pub fn overview(summary: &Summary) -> String {
    format!(
        "Processes: {}, rails: {}, peers: {}, traced for {}",
        summary.processes(),
        summary.rails.len(),
        summary.peers.len(),
        time(summary.nanoseconds())
    )
}

/// Names come from a file, so no control character of theirs reaches the terminal.
pub fn text(summary: &Summary, verdict: &Verdict) -> String {
    let printable = |text: &String| text.replace(char::is_control, "\u{fffd}");
    let mut parts = vec![overview(summary)];
    for Table {
        title,
        header,
        rows,
    } in tables(summary, verdict)
    {
        let mut table = comfy_table::Table::new();
        table.load_preset(presets::NOTHING).set_header(header);
        table.add_rows(rows.iter().map(|(_, cells)| cells.iter().map(printable)));
        for column in table.column_iter_mut().skip(1) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        parts.push(format!("{title}\n{}", table.trim_fmt()));
    }
    parts.push(
        verdict
            .lines
            .iter()
            .map(|line| printable(line) + "\n")
            .collect(),
    );
    parts.join("\n\n")
}

fn rails(summary: &Summary, verdict: &Verdict) -> Table {
    let row = |(rail, group): (_, &Group)| {
        let mut cells = traffic(summary, format!("{rail}"), group, group.bulk());
        cells.extend(percentiles(
            group,
            &[Range::SendWriteSeg, Range::SendEager],
            &[50, 90, 99],
        ));
        let counted = [Role::Retry, Role::Stall, Role::Failover];
        cells.extend(counted.map(|role| group.count(role).to_string()));
        (verdict.rails.contains(rail), cells)
    };
    Table {
        title: "By rail",
        header: header(
            "rail",
            &["p50", "p90", "p99", "retries", "stalls", "failovers"],
        ),
        rows: summary.rails.iter().map(row).collect(),
    }
}

fn peers(summary: &Summary, verdict: &Verdict) -> Table {
    let row = |(&peer, group): (&&str, &Group)| {
        let mut cells = traffic(summary, peer.to_owned(), group, group.bulk_per_lane());
        cells.extend(percentiles(group, &[Range::Send], &[50, 99]));
        cells.extend(percentiles(group, &[Range::Recv], &[50, 99]));
        cells.push(group.count(Role::Stall).to_string());
        (verdict.peers.contains(peer), cells)
    };
    Table {
        title: "By peer",
        header: header(
            "peer",
            &["send p50", "send p99", "recv p50", "recv p99", "stalls"],
        ),
        rows: summary.peers.iter().map(row).collect(),
    }
}

fn nic_trouble(summary: &Summary) -> Table {
    let mut rows = Vec::new();
    for ([host, nic, counter], [(_, first), (_, last)]) in &summary.trace.nic_counters {
        if last > first && TROUBLE.iter().any(|word| counter.contains(word)) {
            let name = format!("{counter} of {nic} on {host}");
            rows.push((false, vec![name, (last - first).to_string()]));
        }
    }
    Table {
        title: "NIC errors and pauses",
        header: vec!["counter", "rose by"],
        rows,
    }
}

fn header(name: &'static str, own: &[&'static str]) -> Vec<&'static str> {
    [&[name, "sent", "received", "throughput", "while busy"], own].concat()
}

fn traffic(summary: &Summary, name: String, group: &Group, bulk: Bulk) -> Vec<String> {
    let sent = group.bytes(Role::Transfer);
    vec![
        name,
        size(sent),
        size(group.bytes(Role::Arrival)),
        rate(sent as f64 * 1e9 / summary.nanoseconds()),
        bulk.rate().map_or("-".to_owned(), rate),
    ]
}

fn percentiles(group: &Group, ranges: &[Range], percents: &[usize]) -> Vec<String> {
    let times = group.latencies(ranges);
    let cell = |&percent| percentile(&times, percent).map_or("-".into(), |ns| time(ns as f64));
    percents.iter().map(cell).collect()
}

pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, &["B", "kB", "MB", "GB", "TB"])
}

pub fn rate(bytes_per_second: f64) -> String {
    size(bytes_per_second as u64) + "/s"
}

pub fn time(nanoseconds: f64) -> String {
    scaled(nanoseconds, &["ns", "µs", "ms", "s"])
}

/// Three digits, in the first of `units` that keeps them below a thousand.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1000.0;
        unit += 1;
    }
    let decimals = if unit == 0 {
        0
    } else {
        usize::from(value < 99.95) + usize::from(value < 9.995)
    };
    format!("{value:.decimals$} {}", units[unit])
}
