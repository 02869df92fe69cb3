//! The owner of every back end.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, mem, process};

use nccl_net_sys::profiler::Callback;
use ofi_tracing_events::nvtx::{comm_domain, device_domain};
use parking_lot::Mutex;

use crate::comm::Comm;
use crate::counters::Counters;
use crate::log::c_string;
use crate::lttng::Lttng;
use crate::nvtx::Domain;
use crate::profiler::Profiler;
use crate::recorder::{Place, Recorder};
use crate::sampler::Sampler;
use crate::{CommTrace, Config, Direction, Error, Labels, Rail};

/// Never reused within a process, since a trace can outlive a [`Tracer`].
static NEXT_COMM: AtomicU64 = AtomicU64::new(1);

/// Dropping it stops the sampler, closes every [`CommTrace`] and destroys every domain.
pub struct Tracer {
    config: Config,
    lttng: Option<Arc<Lttng>>,
    profiler: Arc<Profiler>,
    counters: Arc<Counters>,
    sampler: Option<Sampler>,
    devices: Mutex<Vec<Vec<TracedRail>>>,
    comms: Mutex<Vec<Weak<Comm>>>,
    pid: u32,
}

struct TracedRail {
    nic: String,
    domain: Option<Arc<Domain>>,
}

impl Tracer {
    /// Starts the back ends that `config` asks for. `devices` holds each device's rails.
    pub fn start(config: &Config, devices: &[Vec<Rail>]) -> Result<Self, Error> {
        let lttng = config.lttng.then(Lttng::load).transpose()?.map(Arc::new);
        let counters = Arc::default();
        let tracer = Self {
            config: config.clone(),
            sampler: Sampler::start(config, devices, &counters, lttng.clone())?,
            lttng,
            profiler: Arc::default(),
            counters,
            devices: Mutex::default(),
            comms: Mutex::default(),
            pid: process::id(),
        };
        for rails in devices {
            tracer.add_device(rails);
        }
        Ok(tracer)
    }

    /// Adds the next device. A virtual device's NICs are sampled already, as its members'.
    pub fn add_device(&self, rails: &[Rail]) {
        let mut devices = self.devices.lock();
        let device = devices.len();
        let per_dev = self.config.nvtx_trace_dimension.per_dev;
        let trace = |(index, rail): (usize, &Rail)| TracedRail {
            nic: rail.nic.clone(),
            domain: self.domain(per_dev, &device_domain(device, index)),
        };
        devices.push(rails.iter().enumerate().map(trace).collect());
    }

    /// Reports requests to NCCL's profiler from now on. `None` changes nothing.
    pub fn set_profiler(&self, callback: impl Into<Option<Callback>>) {
        if let Some(callback) = callback.into() {
            self.profiler.set(callback);
        }
    }

    /// The trace of a new comm on `device`, whose other end is `peer` (`host:pid`).
    pub fn comm(&self, device: usize, direction: Direction, peer: &str) -> CommTrace {
        let id = NEXT_COMM.fetch_add(1, Ordering::Relaxed);
        let recorder = Recorder {
            id,
            device,
            peer: c_string(peer),
            places: self.places(id, device, direction, peer),
            lttng: self.lttng.clone(),
        };
        let comm = Arc::new(Comm::new(recorder, self.profiler.clone()));
        let mut comms = self.comms.lock();
        if comms.len() == comms.capacity() {
            comms.retain(|comm| comm.strong_count() > 0);
        }
        comms.push(Arc::downgrade(&comm));
        CommTrace::new(comm)
    }

    /// The place of a comm's whole messages, then that of each of its rails.
    fn places(&self, id: u64, device: usize, direction: Direction, peer: &str) -> Vec<Place> {
        let sends = direction == Direction::Send;
        let own = self.domain(
            self.config.nvtx_trace_dimension.per_comm,
            &comm_domain(sends, id),
        );
        let devices = self.devices.lock();
        let rails = devices.get(device).map_or(&[][..], Vec::as_slice);
        let place = |rail: Option<usize>| {
            let mut labels: Labels = vec![("dev", device.to_string())];
            if let Some(rail) = rail {
                labels.extend([("rail", rail.to_string()), ("nic", rails[rail].nic.clone())]);
            }
            labels.push(("peer", peer.to_owned()));
            let shared = rails
                .get(rail.unwrap_or(0))
                .and_then(|rail| rail.domain.as_ref());
            let tracks = [shared, own.as_ref()].map(|domain| Some(domain?.track(&labels)));
            labels.push(("direction", if sends { "send" } else { "recv" }.to_owned()));
            let series = self.sampler.is_some().then(|| self.counters.series(labels));
            Place { tracks, series }
        };
        [None]
            .into_iter()
            .chain((0..rails.len()).map(Some))
            .map(place)
            .collect()
    }

    fn domain(&self, wanted: bool, name: &str) -> Option<Arc<Domain>> {
        wanted.then(|| Domain::for_events(name, self.config.nvtx_range_format))?
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // A forked child has no sampler to join, and the domains are its parent's to destroy.
        if process::id() != self.pid {
            mem::forget((self.sampler.take(), mem::take(self.devices.get_mut())));
            return;
        }
        // At exit NCCL's profiler may be gone already, so its events are left as they are.
        self.profiler.clear();
        for comm in self.comms.get_mut().iter().filter_map(Weak::upgrade) {
            comm.close();
        }
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tracer").field(&self.config).finish()
    }
}
