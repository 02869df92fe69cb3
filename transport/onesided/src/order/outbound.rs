//! Transfers on their way to one rank: staged, described, sent, and at last applied there.

use std::collections::VecDeque;

use ofi_transport::Result;

use super::note::violation;
use super::{
    Access, Bytes, Device, IN_FLIGHT, Link, Local, Note, Pool, Slot, Transfer, Way, settle,
};

struct Outgoing<R> {
    transfer: Transfer,
    source: Option<(Bytes, Access)>,
    slot: Option<Slot>,
    request: Option<R>,
}

/// Transfers pass each stage in order, so a stage is a count of those that have passed it.
pub(super) struct Outbound<L: Link> {
    queue: VecDeque<Outgoing<L::Request>>,
    admitted: u64,
    described: u64,
    posted: u64,
    sent: u64,
    applied: u64,
    pub finished: u64,
}

impl<L: Link> Outbound<L> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            admitted: 0,
            described: 0,
            posted: 0,
            sent: 0,
            applied: 0,
            finished: 0,
        }
    }

    /// Returns what `finished` will be when the transfer is.
    pub fn push(&mut self, transfer: Transfer, source: Option<(Bytes, Access)>) -> u64 {
        self.queue.push_back(Outgoing {
            transfer,
            source,
            slot: None,
            request: None,
        });
        self.finished + self.queue.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn reads(&self, window: u32) -> bool {
        let mut sources = self.queue.iter().filter_map(|outgoing| outgoing.source);
        sources.any(|(bytes, _)| bytes.region == window)
    }

    pub fn on_applied(&mut self, count: u64) -> Result<()> {
        if !(self.applied..=self.described).contains(&count) {
            return Err(violation("a count of transfers that were never made"));
        }
        self.applied = count;
        Ok(())
    }

    fn at(&mut self, count: u64) -> &mut Outgoing<L::Request> {
        &mut self.queue[(count - self.finished) as usize]
    }

    /// Takes slots, and starts the copies into them.
    pub fn admit(&mut self, local: &mut Local<impl Device>) -> Result<()> {
        while self.admitted < self.finished + self.queue.len().min(IN_FLIGHT) as u64 {
            let next = self.at(self.admitted);
            if let Some((bytes, Access::Staged)) = next.source {
                next.slot = local.pool.take(Way::Out);
                let Some(slot) = next.slot else { break };
                let buffer = local.device.buffer(slot);
                local.device.copy(slot, bytes.address, buffer, bytes.len)?;
                local.device.mark(slot)?;
            }
            self.admitted += 1;
        }
        Ok(())
    }

    /// Only a transfer that has its slot is described, so the slot that the target then takes for
    /// it never waits on our pool. Returns whether a note has carried `applied_here`.
    pub fn describe(&mut self, link: &mut L, applied_here: u64) -> Result<bool> {
        let before = self.described;
        while self.described < self.admitted
            && link.tell(Note::Transfer(self.at(self.described).transfer).encode(applied_here))?
        {
            self.described += 1;
        }
        Ok(self.described > before)
    }

    pub fn post(&mut self, link: &mut L, local: &mut Local<impl Device>) -> Result<()> {
        while self.posted < self.described {
            let next = self.at(self.posted);
            if let Some((bytes, _)) = next.source {
                next.request = match next.slot {
                    None => link.send(bytes)?,
                    Some(slot) if local.device.is_done(slot)? => {
                        link.send(local.staging(slot, bytes.len))?
                    }
                    Some(_) => None,
                };
                if next.request.is_none() {
                    break;
                }
            }
            self.posted += 1;
        }
        Ok(())
    }

    pub fn finish(&mut self, link: &mut L, pool: &mut Pool) -> Result<()> {
        while self.sent < self.posted && settle(link, &mut self.at(self.sent).request)? {
            if let Some(slot) = self.at(self.sent).slot.take() {
                pool.give_back(slot);
            }
            self.sent += 1;
        }
        let finished = self.sent.min(self.applied);
        self.queue.drain(..(finished - self.finished) as usize);
        self.finished = finished;
        Ok(())
    }

    /// For when the link is gone. Returns whether the target had applied everything.
    pub fn abandon(&mut self, pool: &mut Pool) -> bool {
        let complete = self.applied == self.finished + self.queue.len() as u64;
        let slots = self.queue.drain(..).filter_map(|outgoing| outgoing.slot);
        slots.for_each(|slot| pool.abandon(slot));
        self.finished = self.applied;
        complete
    }
}
