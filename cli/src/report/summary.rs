//! Gathers the lanes by rail and by peer, and measures each group.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use ofi_tracing_events::{Range, Role};

use super::trace::{Lane, Record, Trace};

/// Smaller transfers take the time of a round trip, whatever the rail's speed.
pub const BULK_BYTES: u64 = 16 << 10;

pub struct Summary<'a> {
    pub trace: &'a Trace,
    pub rails: BTreeMap<RailId<'a>, Group<'a>>,
    pub peers: BTreeMap<&'a str, Group<'a>>,
    /// The first event's start and the last one's end.
    pub period: (i64, i64),
}

/// The processes of a host share its rails.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RailId<'a> {
    pub host: &'a str,
    pub device: u32,
    pub rail: u32,
    pub nic: &'a str,
}

#[derive(Default)]
pub struct Group<'a>(pub Vec<&'a Lane>);

/// The bulk stripes of some lanes.
#[derive(Clone, Copy, Default)]
pub struct Bulk {
    pub stripes: usize,
    pub bytes: u64,
    /// Nanoseconds with at least one stripe outstanding.
    pub busy: i64,
}

impl<'a> Summary<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut rails = BTreeMap::<_, Group>::new();
        let mut peers = BTreeMap::<_, Group>::new();
        for lane in &trace.lanes {
            if let Some(rail) = RailId::of(lane) {
                rails.entry(rail).or_default().0.push(lane);
            }
            peers
                .entry(lane.route.peer.as_str())
                .or_default()
                .0
                .push(lane);
        }
        let records = || trace.lanes.iter().flat_map(|lane| &lane.records);
        let start = records().map(|record| record.start).min().unwrap_or(0);
        let end = records().map(|record| record.end).max().unwrap_or(0);
        Self {
            trace,
            rails,
            peers,
            period: (start, end.max(start.saturating_add(1))),
        }
    }

    pub fn nanoseconds(&self) -> f64 {
        self.period.1.abs_diff(self.period.0) as f64
    }

    /// For rails of one host. Processes that see different NICs use the same numbers for them.
    pub fn same_device(&self, one: RailId<'a>, other: RailId<'a>) -> bool {
        let pids = |rail| {
            self.rails[&rail]
                .0
                .iter()
                .map(|lane| lane.route.pid)
                .collect::<HashSet<_>>()
        };
        one.device == other.device && !pids(one).is_disjoint(&pids(other))
    }

    pub fn processes(&self) -> usize {
        let process = |lane: &'a Lane| (&lane.route.host, lane.route.pid);
        self.trace
            .lanes
            .iter()
            .map(process)
            .collect::<HashSet<_>>()
            .len()
    }
}

impl<'a> RailId<'a> {
    pub fn of(lane: &'a Lane) -> Option<Self> {
        let (rail, nic) = lane.route.rail.as_ref()?;
        Some(Self {
            host: &lane.route.host,
            device: lane.route.device,
            rail: *rail,
            nic,
        })
    }
}

impl fmt::Display for RailId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            host,
            device,
            rail,
            nic,
        } = self;
        write!(f, "dev {device} rail {rail} ({nic}) on {host}")
    }
}

impl<'a> Group<'a> {
    pub fn records(&self, role: Role) -> impl Iterator<Item = &'a Record> + '_ {
        let records = self.0.iter().flat_map(|lane| &lane.records);
        records.filter(move |record| record.event.role == role)
    }

    pub fn count(&self, role: Role) -> usize {
        self.records(role).count()
    }

    pub fn bytes(&self, role: Role) -> u64 {
        self.records(role).map(Record::moved).sum()
    }

    /// The sorted durations of the finished `ranges`.
    pub fn latencies(&self, ranges: &[Range]) -> Vec<u64> {
        let wanted = |record: &&Record| ranges.iter().any(|range| record.is(range.event()));
        let records = self.0.iter().flat_map(|lane| &lane.records).filter(wanted);
        let finished = records.filter(|record| record.finished);
        let mut times: Vec<_> = finished
            .map(|record| record.end.abs_diff(record.start))
            .collect();
        times.sort_unstable();
        times
    }

    /// Taking the lanes as one queue, as a rail's are.
    pub fn bulk(&self) -> Bulk {
        let stripe = Range::SendWriteSeg.event();
        let is_bulk = |record: &&Record| record.is(stripe) && record.size() >= BULK_BYTES;
        let stripes: Vec<_> = self.records(Role::Transfer).filter(is_bulk).collect();
        Bulk {
            stripes: stripes.len(),
            bytes: stripes.iter().map(|record| record.moved()).sum(),
            busy: union(stripes).iter().map(|(start, end)| end - start).sum(),
        }
    }

    /// Taking each lane as a queue of its own, so that the rate is that of one rail.
    pub fn bulk_per_lane(&self) -> Bulk {
        let each = self.0.iter().map(|&lane| Group(vec![lane]).bulk());
        each.fold(Bulk::default(), |sum, lane| Bulk {
            stripes: sum.stripes + lane.stripes,
            bytes: sum.bytes + lane.bytes,
            busy: sum.busy.saturating_add(lane.busy),
        })
    }
}

impl Bulk {
    /// Bytes a second while busy.
    pub fn rate(&self) -> Option<f64> {
        (self.busy > 0).then(|| self.bytes as f64 * 1e9 / self.busy as f64)
    }
}

/// The stretches of time that at least one of `records` covers.
pub fn union<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<(i64, i64)> {
    let mut spans: Vec<_> = records
        .into_iter()
        .map(|record| (record.start, record.end))
        .collect();
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    spans
}

/// By nearest rank.
pub fn percentile<T: Copy>(sorted: &[T], percent: usize) -> Option<T> {
    sorted
        .get((sorted.len() * percent).div_ceil(100).checked_sub(1)?)
        .copied()
}
