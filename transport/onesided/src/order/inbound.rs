//! Transfers from one rank: received in any order, and applied in the order of their notes.

use std::collections::VecDeque;

use ofi_transport::Result;

use super::note::violation;
use super::outbound::Outbound;
use super::window::check_signal_alignment;
use super::{
    Access, Bytes, Device, IN_FLIGHT, Link, Local, Pool, SLOT_SIZE, Signal, Slot, Transfer, Way,
    Windows, settle,
};

struct Incoming<R> {
    transfer: Transfer,
    /// Where the data belongs.
    target: Option<(Bytes, Access)>,
    /// What a get asks for.
    source: Option<(Bytes, Access)>,
    signal: Option<Addition>,
    slot: Option<Slot>,
    /// The receive, and then the flush.
    request: Option<R>,
}

#[derive(Clone, Copy)]
struct Addition {
    word: Bytes,
    on_gpu: bool,
    value: u64,
}

impl Addition {
    fn locate(signal: Signal, windows: &Windows) -> Result<Self> {
        let (word, access) = windows.locate(signal.at, 8)?;
        check_signal_alignment(word.address as u64)?;
        Ok(Self {
            word,
            on_gpu: access != Access::Host,
            value: signal.value,
        })
    }
}

impl<R> Incoming<R> {
    fn staged(&self) -> Option<Bytes> {
        self.target
            .and_then(|(bytes, access)| (access == Access::Staged).then_some(bytes))
    }

    fn gpu_signal(&self) -> Option<Addition> {
        self.signal.filter(|signal| signal.on_gpu)
    }
}

/// Transfers pass each stage in order, so a stage is a count of those that have passed it.
pub(super) struct Inbound<L: Link> {
    queue: VecDeque<Incoming<L::Request>>,
    admitted: u64,
    landed: u64,
    issued: u64,
    pub applied: u64,
    /// How many of the applied ones answered our gets.
    pub replies: u64,
}

impl<L: Link> Inbound<L> {
    pub fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            admitted: 0,
            landed: 0,
            issued: 0,
            applied: 0,
            replies: 0,
        }
    }

    pub fn push(&mut self, transfer: Transfer, windows: &Windows) -> Result<()> {
        let locate = |spot, len| match len {
            0 => Ok(None),
            _ => match windows.locate(spot, len)? {
                (bytes, Access::Staged) if bytes.len > SLOT_SIZE => {
                    Err(violation("an oversized transfer"))
                }
                found => Ok(Some(found)),
            },
        };
        let (target, source, signal) = match transfer {
            Transfer::Put { to, len, signal } => (locate(to, len)?, None, signal),
            Transfer::Reply { to, len } => (locate(to, len)?, None, None),
            Transfer::Get { from, len, .. } => (None, locate(from, len)?, None),
        };
        if self.queue.len() == IN_FLIGHT {
            return Err(violation("too many transfers"));
        }
        self.queue.push_back(Incoming {
            transfer,
            target,
            source,
            signal: signal
                .map(|signal| Addition::locate(signal, windows))
                .transpose()?,
            slot: None,
            request: None,
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn touches(&self, window: u32) -> bool {
        self.queue.iter().any(|incoming| {
            let data = incoming.target.or(incoming.source).map(|(bytes, _)| bytes);
            let word = incoming.signal.map(|signal| signal.word);
            data.into_iter()
                .chain(word)
                .any(|bytes| bytes.region == window)
        })
    }

    fn at(&mut self, count: u64) -> &mut Incoming<L::Request> {
        &mut self.queue[(count - self.applied) as usize]
    }

    pub fn progress(
        &mut self,
        link: &mut L,
        local: &mut Local<impl Device>,
        answers: &mut Outbound<L>,
    ) -> Result<()> {
        self.admit(link, local)?;
        self.land(link)?;
        self.issue(link, local)?;
        self.apply(local, answers)
    }

    /// Takes slots and posts receives. Slots are taken in order, so none waits for a later one.
    fn admit(&mut self, link: &mut L, local: &mut Local<impl Device>) -> Result<()> {
        while self.admitted < self.applied + self.queue.len() as u64 {
            let next = self.at(self.admitted);
            if next.staged().is_some() || next.gpu_signal().is_some() {
                next.slot = next.slot.or_else(|| local.pool.take(Way::In));
                if next.slot.is_none() {
                    break;
                }
            }
            if let Some((bytes, _)) = next.target {
                let staging = next
                    .staged()
                    .and(next.slot)
                    .map(|slot| local.staging(slot, bytes.len));
                next.request = link.receive(staging.unwrap_or(bytes))?;
                if next.request.is_none() {
                    break;
                }
            }
            self.admitted += 1;
        }
        Ok(())
    }

    fn land(&mut self, link: &mut L) -> Result<()> {
        while self.landed < self.admitted && settle(link, &mut self.at(self.landed).request)? {
            let next = self.at(self.landed);
            if let Some((bytes, Access::Direct)) = next.target {
                next.request = link.flush(bytes)?;
            }
            self.landed += 1;
        }
        Ok(())
    }

    /// Queues copies and additions on the one inbound stream, which keeps them in order.
    fn issue(&mut self, link: &mut L, local: &mut Local<impl Device>) -> Result<()> {
        while self.issued < self.landed && settle(link, &mut self.at(self.issued).request)? {
            let next = self.at(self.issued);
            if let Some(slot) = next.slot {
                if let Some(bytes) = next.staged() {
                    let buffer = local.device.buffer(slot);
                    local.device.copy(slot, buffer, bytes.address, bytes.len)?;
                }
                if let Some(signal) = next.gpu_signal() {
                    local
                        .device
                        .add_on_gpu(slot, signal.word.address, signal.value)?;
                }
                local.device.mark(slot)?;
            }
            self.issued += 1;
        }
        Ok(())
    }

    /// Does what must wait until the stream has caught up: host signals, and the answers to gets.
    fn apply(&mut self, local: &mut Local<impl Device>, answers: &mut Outbound<L>) -> Result<()> {
        while self.applied < self.issued {
            let next = &self.queue[0];
            if let Some(slot) = next.slot {
                if !local.device.is_done(slot)? {
                    break;
                }
                local.pool.give_back(slot);
            }
            if let Some(signal) = next.signal.filter(|signal| !signal.on_gpu) {
                local.device.add_on_host(signal.word.address, signal.value);
            }
            match next.transfer {
                Transfer::Put { .. } => {}
                Transfer::Reply { .. } => self.replies += 1,
                Transfer::Get { to, len, .. } => {
                    _ = answers.push(Transfer::Reply { to, len }, next.source)
                }
            }
            self.queue.pop_front();
            self.applied += 1;
        }
        Ok(())
    }

    /// For when the link is gone.
    pub fn abandon(&mut self, pool: &mut Pool) {
        let slots = self.queue.drain(..).filter_map(|incoming| incoming.slot);
        slots.for_each(|slot| pool.abandon(slot));
    }
}
