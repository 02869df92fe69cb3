//! The report as one page, with no script and nothing to fetch. `maud` escapes every name.

use std::collections::HashMap;
use std::fmt::Display;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use ofi_tracing_events::Role;

use super::summary::{Group, Summary, union};
use super::tables::{self, Table, rate, time};
use super::trace::Lane;
use super::verdict::Verdict;

/// The steps of a timeline, which are also its SVG units.
const BINS: usize = 240;
const HEIGHT: f64 = 100.0;
/// The most timelines of rails, and of peers. Those that are blamed always have one.
const MAX_TIMELINES: usize = 64;
const AXIS_STEPS: u32 = 4;

pub fn page(summary: &Summary, verdict: &Verdict) -> String {
    let rails = summary
        .rails
        .iter()
        .map(|(id, group)| (verdict.rails.contains(id), id, group));
    let peers = summary
        .peers
        .iter()
        .map(|(id, group)| (verdict.peers.contains(id), id, group));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "ofi-nccl report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "ofi-nccl report" }
                p.note { (tables::overview(summary)) }
                div.verdict.blamed[verdict.blames()] {
                    @for line in &verdict.lines { p { (line) } }
                }
                (timelines("Sent on each rail", summary, rails.collect()))
                (timelines("Sent to each peer", summary, peers.collect()))
                @for each in tables::tables(summary, verdict) { (table(&each)) }
            }
        }
    };
    page.into_string()
}

fn table(table: &Table) -> Markup {
    html! {
        h2 { (table.title) }
        div.scroll { table {
            tr { @for name in &table.header { th { (name) } } }
            @for (blamed, cells) in &table.rows {
                tr.blamed[*blamed] { @for cell in cells { td { (cell) } } }
            }
        } }
    }
}

/// One row for each group that has something to show, all to one scale.
fn timelines(
    title: &str,
    summary: &Summary,
    mut rows: Vec<(bool, impl Display, &Group)>,
) -> Markup {
    let drawn = [Role::Transfer, Role::Stall];
    rows.retain(|row| row.0 || drawn.iter().any(|&role| row.2.count(role) > 0));
    let total = rows.len();
    let mut room = MAX_TIMELINES.saturating_sub(rows.iter().filter(|row| row.0).count());
    rows.retain(|row| row.0 || room.checked_sub(1).map(|left| room = left).is_some());
    let lines: Vec<_> = rows
        .iter()
        .map(|row| Timeline::new(summary, row.2))
        .collect();
    let peak = lines
        .iter()
        .flat_map(|line| &line.rate)
        .copied()
        .fold(1.0, f64::max);
    html! {
        h2 { (title) }
        p.note {
            span.key.rate {} "throughput, 0 to " (rate(peak))
            span.key.busy {} "share of time busy"
            span.key.stall {} "stall"
            span.key.failover {} "failover"
            @if rows.len() < total { " — " (rows.len()) " of " (total) " shown" }
        }
        div.timelines {
            @for ((blamed, name, _), line) in rows.iter().zip(&lines) {
                div.name.blamed[*blamed] { (name) }
                (line.draw(peak))
            }
            div {}
            div.axis.note {
                @for step in 0..=AXIS_STEPS {
                    span { (time(summary.nanoseconds() * f64::from(step) / f64::from(AXIS_STEPS))) }
                }
            }
        }
    }
}

/// Each holds a value for every bin.
struct Timeline {
    rate: Vec<f64>,
    busy: Vec<f64>,
    stalls: Vec<f64>,
    failovers: Vec<f64>,
}

impl Timeline {
    fn new(summary: &Summary, group: &Group) -> Self {
        let bin = summary.nanoseconds() / BINS as f64;
        let marks = |role| {
            spread(
                summary,
                group.records(role).map(|mark| (mark.start, mark.end, 1.0)),
            )
        };
        let sent = group.0.iter().flat_map(|lane| in_service(lane));
        let sent = sent.map(|(start, end, bytes)| (start, end, bytes as f64 * 1e9 / bin));
        let busy = union(group.records(Role::Transfer)).into_iter();
        Self {
            rate: spread(summary, sent),
            busy: spread(
                summary,
                busy.map(|(start, end)| (start, end, (end - start) as f64 / bin)),
            ),
            stalls: marks(Role::Stall),
            failovers: marks(Role::Failover),
        }
    }

    fn draw(&self, peak: f64) -> Markup {
        html! {
            svg viewBox={ "0 0 " (BINS) " " (HEIGHT) } preserveAspectRatio="none" {
                path.busy d=(area(&self.busy, 1.0)) {}
                path.rate d=(area(&self.rate, peak)) {}
                @for (class, counts) in [("stall", &self.stalls), ("failover", &self.failovers)] {
                    @for (bin, count) in counts.iter().enumerate().filter(|(_, n)| **n > 0.0) {
                        rect class=(class) x=(bin) width="0.7" height=(HEIGHT) {
                            title { (class) " × " (count) }
                        }
                    }
                }
            }
        }
    }
}

/// Each transfer's bytes, from the end of the one before it. Until then it was only queued.
fn in_service(lane: &Lane) -> impl Iterator<Item = (i64, i64, u64)> {
    let mut last_end = HashMap::new();
    let transfers = lane
        .records
        .iter()
        .filter(|record| record.event.role == Role::Transfer);
    transfers.map(move |record| {
        let previous = last_end.insert(record.event.index, record.end);
        (
            record.start.max(previous.unwrap_or(i64::MIN)),
            record.end,
            record.moved(),
        )
    })
}

/// Shares each amount among the bins from its start to its end, evenly in time.
fn spread(summary: &Summary, amounts: impl Iterator<Item = (i64, i64, f64)>) -> Vec<f64> {
    let place =
        |time: i64| time.abs_diff(summary.period.0) as f64 / summary.nanoseconds() * BINS as f64;
    let mut bins = vec![0.0; BINS];
    for (start, end, amount) in amounts {
        let (from, to) = (place(start), place(end));
        let [first, last] = [from, to].map(|place| (place as usize).min(BINS - 1));
        if first == last {
            bins[first] += amount;
            continue;
        }
        for (index, bin) in bins.iter_mut().enumerate().take(last + 1).skip(first) {
            let covered = to.min(index as f64 + 1.0) - from.max(index as f64);
            *bin += amount * covered / (to - from);
        }
    }
    bins
}

/// An SVG path that fills below `values`, with `top` at full height.
fn area(values: &[f64], top: f64) -> String {
    let step = |value: &f64| format!("V{:.1}h1", HEIGHT * (1.0 - value / top));
    format!(
        "M0 {HEIGHT}{}V{HEIGHT}z",
        values.iter().map(step).collect::<String>()
    )
}
