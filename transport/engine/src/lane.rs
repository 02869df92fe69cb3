//! Lanes: extra tcp ports, each driven by a worker thread, that carry a node's stripes.
//!
//! libfabric runs tcp on the thread that calls it, and one thread cannot fill a fast link.

mod exchange;

use std::os::fd::RawFd;
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use ofi_protocol::{LinkId, Post, Purpose, Transfer};
use parking_lot::{Mutex, MutexGuard};

use self::exchange::Exchange;
use crate::Result;
use crate::port::{Event, Events, Port, Rail};
use crate::worker::{Worker, Workers};

pub(crate) struct Lane {
    exchange: Exchange<Port, (LinkId, Transfer), Event>,
    worker: Arc<Worker>,
}

impl Lane {
    /// One round of the worker's. Returns whether it did anything, or `None` if the lane is closed.
    pub fn drive(&self, chores: bool) -> Option<bool> {
        self.exchange.drive(|port, next, events| {
            let refused = next
                .filter(|&(link, transfer)| port.transfer(link, &transfer, events) == Post::Busy);
            port.poll(events);
            if chores {
                port.do_chores(events);
            } else if port.is_connecting() {
                port.poll_connections(events);
            }
            refused
        })
    }

    pub fn prepare_to_sleep(&self) -> Option<[RawFd; 2]> {
        self.exchange.if_idle(Port::prepare_to_sleep)
    }

    #[inline(never)]
    pub fn transfer(&self, link: LinkId, transfer: Transfer) {
        self.exchange.push((link, transfer));
        self.worker.wake();
    }

    /// Uses the port from the node's thread, while the worker waits.
    pub fn with_port<T>(&self, action: impl FnOnce(&mut Port, &mut Events) -> T) -> T {
        let result = self.exchange.with_port(action);
        self.worker.wake();
        result
    }
}

/// One node's lanes.
pub(crate) struct Lanes {
    workers: Arc<Workers>,
    /// Each with its rail and worker.
    open: Vec<(u8, usize, Arc<Lane>)>,
    /// How many inbound and outbound links each worker has been given.
    assigned: [usize; 2],
    events: Arc<SegQueue<Event>>,
}

impl Lanes {
    pub fn new(workers: Arc<Workers>) -> Self {
        Self {
            workers,
            open: Vec::new(),
            assigned: [0; 2],
            events: Arc::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.workers.count()
    }

    /// The lane for a new bulk link, if there are lanes. Links of each direction go round the workers.
    pub fn assign(&mut self, rail: &Rail, purpose: Purpose) -> Result<Option<Arc<Lane>>> {
        let turn = &mut self.assigned[usize::from(purpose == Purpose::Outbound)];
        let Some(index) = turn.checked_rem(self.workers.count()) else {
            return Ok(None);
        };
        *turn += 1;
        if let Some((.., lane)) = self
            .open
            .iter()
            .find(|(on, worker, _)| (*on, *worker) == (rail.index, index))
        {
            return Ok(Some(lane.clone()));
        }
        let lane = Arc::new(Lane {
            exchange: Exchange::new(Port::open_lane(rail.clone())?, self.events.clone()),
            worker: self.workers.get(index)?,
        });
        lane.worker.adopt(lane.clone());
        self.open.push((rail.index, index, lane.clone()));
        Ok(Some(lane))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.open.iter().map(|(.., lane)| &**lane)
    }

    #[inline]
    pub fn are_open(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline]
    pub fn next_event(&self) -> Option<Event> {
        self.are_open().then(|| self.events.pop())?
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for lane in self.iter() {
            lane.exchange.close();
            lane.worker.wake();
        }
        while self.events.pop().is_some() {}
    }
}
