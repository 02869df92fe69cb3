//! Flushing GPUDirect writes. A read that a NIC makes of GPU memory cannot pass its earlier writes.

use std::time::{Duration, Instant};

use ofi_protocol::{Buffer, CommId, Io};

use crate::rails::Rails;

/// A rail that has not answered by now has failed, and its writes left the bus long ago.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Flushes {
    pending: Vec<Flush>,
    issued: u32,
}

struct Flush {
    id: u32,
    comm: CommId,
    request: ofi_protocol::Request,
    buffer: Buffer,
    /// A bit for each rail whose read is not posted, and for each whose read has not come back.
    unposted: u8,
    unanswered: u8,
    /// Set by the first round of chores that finds it pending, to spare a quick flush the clock.
    noticed: Option<Instant>,
}

impl Flushes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn forget(&mut self, comm: CommId) {
        self.pending.retain(|flush| flush.comm != comm);
    }

    /// Stops posting reads of a region that is going away.
    pub fn release(&mut self, comm: CommId, region: u32) {
        self.pending
            .iter_mut()
            .filter(|flush| flush.comm == comm && flush.buffer.region == region)
            .for_each(|flush| flush.unposted = 0);
    }
}

impl Rails {
    pub fn start_flush(
        &mut self,
        comm: CommId,
        request: ofi_protocol::Request,
        buffer: Buffer,
        rails: u8,
    ) {
        let flushes = &mut self.flushes;
        flushes.issued = flushes.issued.wrapping_add(1);
        flushes.pending.push(Flush {
            id: flushes.issued,
            comm,
            request,
            buffer,
            unposted: rails,
            unanswered: rails,
            noticed: None,
        });
        self.post_flushes();
    }

    pub fn post_flushes(&mut self) {
        for index in 0..self.flushes.pending.len() {
            let Flush {
                id,
                buffer,
                unposted,
                ..
            } = self.flushes.pending[index];
            for rail in (0..self.ports.len()).filter(|rail| unposted & 1 << rail != 0) {
                let address = self.remote_address(buffer);
                let posted = self.ports[rail].read_back(id, buffer.region, address, &self.registry);
                if posted
                    .inspect_err(|error| tracing::debug!("cannot flush rail {rail}: {error}"))
                    .unwrap_or(true)
                {
                    self.flushes.pending[index].unposted &= !(1 << rail);
                }
            }
        }
    }

    pub fn on_flushed(&mut self, id: u32, rail: u8) {
        self.finish_flushes(|flush| {
            flush.unanswered &= !(u8::from(flush.id == id) << rail);
            flush.unanswered == 0
        });
    }

    pub fn expire_flushes(&mut self) {
        self.finish_flushes(|flush| {
            let expired = flush.noticed.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
            if expired {
                tracing::warn!("a GPUDirect flush got no answer from rail {} within {PATIENCE:?}; carrying on without it", flush.unanswered.trailing_zeros());
            }
            expired
        });
    }

    fn finish_flushes(&mut self, mut is_done: impl FnMut(&mut Flush) -> bool) {
        let mut pending = std::mem::take(&mut self.flushes.pending);
        pending
            .extract_if(.., |flush| is_done(flush))
            .for_each(|flush| self.finish(flush.request, 0, 0, 0));
        self.flushes.pending = pending;
    }
}
