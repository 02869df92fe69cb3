//! Hands each event of a comm to NVTX, LTTng and the counters.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Instant;

use nvtx_sys::RangeId;
use ofi_tracing_events::{Event, Fields, Mark, Range, Role};

use crate::counters::Series;
use crate::lttng::{Lttng, Record};
use crate::nvtx::Track;

pub(crate) struct Recorder {
    pub id: u64,
    pub device: usize,
    pub peer: CString,
    /// That of whole messages, then one for each rail.
    pub places: Vec<Place>,
    pub lttng: Option<Arc<Lttng>>,
}

/// Where the events of one rail go, or those of whole messages.
pub(crate) struct Place {
    /// In the device's domain and in the comm's.
    pub tracks: [Option<Track>; 2],
    pub series: Option<Arc<Series>>,
}

/// One event, with the place that it goes to.
#[derive(Clone, Copy)]
struct Located {
    event: &'static Event,
    fields: Fields,
    place: usize,
    /// Pairs a range's start and end in LTTng. 0 for a mark.
    request: u64,
}

pub(crate) struct OpenRange {
    at: Located,
    ids: [RangeId; 2],
    started: Option<Instant>,
}

impl Recorder {
    pub fn records(&self) -> bool {
        let Place { tracks, series } = &self.places[0];
        self.lttng.is_some() || series.is_some() || tracks.iter().any(Option::is_some)
    }

    pub fn begin(&self, range: Range, fields: Fields, request: u64) -> OpenRange {
        let at = self.locate(range.event(), fields, request);
        let Place { tracks, series } = &self.places[at.place];
        self.fire(at, 0, fields.bytes);
        let start = |track: &Track| track.begin(at.event, fields);
        OpenRange {
            at,
            ids: tracks
                .each_ref()
                .map(|track| track.as_ref().map_or(0, start)),
            started: series.as_ref().map(|_| Instant::now()),
        }
    }

    /// `moved` is `None` for an abandoned range.
    pub fn end(&self, open: &OpenRange, moved: Option<u32>) {
        let at = open.at;
        let Place { tracks, series } = &self.places[at.place];
        if moved.is_none() {
            let event = Mark::Abandon.event();
            self.emit_mark(Located { event, ..at });
        }
        for (track, id) in tracks.iter().zip(open.ids) {
            if let Some(track) = track {
                track.end(id);
            }
        }
        self.fire(at, 1, moved.unwrap_or(0));
        if let (Some(series), Some(bytes)) = (series, moved) {
            series.count(at.event.role, bytes, open.started);
        }
    }

    pub fn mark(&self, mark: Mark, fields: Fields) {
        self.emit_mark(self.locate(mark.event(), fields, 0));
    }

    fn emit_mark(&self, at: Located) {
        let Place { tracks, series } = &self.places[at.place];
        for track in tracks.iter().flatten() {
            track.mark(at.event, at.fields);
        }
        self.fire(at, 0, at.fields.bytes);
        if let Some(series) = series {
            series.count(at.event.role, at.fields.bytes, None);
        }
    }

    /// An event that names a rail which the device lacks is placed on none.
    fn locate(&self, event: &'static Event, fields: Fields, request: u64) -> Located {
        let of_rail = usize::from(fields.rail) + 1;
        let on_rail = event.role != Role::Message && of_rail < self.places.len();
        Located {
            event,
            fields,
            place: if on_rail { of_rail } else { 0 },
            request,
        }
    }

    fn fire(&self, at: Located, tracepoint: usize, size: u32) {
        if let Some(lttng) = &self.lttng {
            let record = Record {
                peer: self.peer.as_ptr(),
                comm: self.id,
                request: at.request,
                dev: self.device as i32,
                rail: at.place as i32 - 1,
                size,
                seq: at.fields.seq,
            };
            // SAFETY: `peer` is a C string that outlives the call.
            unsafe { lttng.fire(at.event, tracepoint, &record) };
        }
    }
}
