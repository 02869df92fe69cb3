//! The plugin's events, by where they happened. Times are nanoseconds since the Unix epoch.

use std::collections::{BTreeMap, HashMap};

use ofi_tracing_events::{Event, Mark, nvtx};

#[derive(Default)]
pub struct Trace {
    pub lanes: Vec<Lane>,
    /// The first and last sample of each counter, by host, NIC and name.
    pub nic_counters: BTreeMap<[String; 3], [(i64, u64); 2]>,
    index: HashMap<Route, usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub host: String,
    pub pid: i64,
    pub device: u32,
    /// The rail and its NIC. Whole messages have none.
    pub rail: Option<(u32, String)>,
    pub peer: String,
}

/// What one process exchanged with one peer over one rail, or as whole messages.
pub struct Lane {
    pub route: Route,
    /// In the order of their ends, once the trace is settled.
    pub records: Vec<Record>,
}

/// A range, or a mark, which ends when it starts.
#[derive(Clone, Copy)]
pub struct Record {
    pub event: &'static Event,
    pub start: i64,
    pub end: i64,
    pub payload: u64,
    /// False if the range was abandoned, or still open when the capture ended.
    pub finished: bool,
}

impl Record {
    pub fn is(&self, event: &Event) -> bool {
        self.event.index == event.index
    }

    pub fn size(&self) -> u64 {
        nvtx::payload_bytes(self.payload)
    }

    pub fn moved(&self) -> u64 {
        if self.finished { self.size() } else { 0 }
    }
}

impl Trace {
    /// The place in `lanes` of the lane for `route`.
    pub fn lane(&mut self, route: Route) -> usize {
        *self.index.entry(route).or_insert_with_key(|route| {
            self.lanes.push(Lane {
                route: route.clone(),
                records: Vec::new(),
            });
            self.lanes.len() - 1
        })
    }

    pub fn sample(&mut self, counter: [String; 3], time: i64, value: u64) {
        let sample = (time, value);
        let [first, last] = self.nic_counters.entry(counter).or_insert([sample; 2]);
        (*first, *last) = (sample.min(*first), sample.max(*last));
    }

    /// Gives each `Abandon` mark to the next range with its payload to end.
    pub fn settle(&mut self) {
        for lane in &mut self.lanes {
            lane.records
                .sort_by_key(|record| (record.end, record.event.is_range()));
            let mut waiting = HashMap::<u64, usize>::new();
            for record in &mut lane.records {
                if record.is(Mark::Abandon.event()) {
                    *waiting.entry(record.payload).or_default() += 1;
                } else if record.event.is_range()
                    && let Some(marks @ 1..) = waiting.get_mut(&record.payload)
                {
                    *marks -= 1;
                    record.finished = false;
                }
            }
        }
    }
}
