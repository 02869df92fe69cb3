//! Grants: a receiver's word that a buffer is posted, and whether its sender has any use for them.
//!
//! NCCL posts buffers of a megabyte even for a collective of a few bytes. Granting those would put
//! more frames on the wire than the messages do, so a sender that keeps wasting grants says so.

use std::ops::DerefMut;

use ofi_tracing::{Fields as Traced, Mark, Range};
use zerocopy::IntoBytes;

use crate::arena::ReceiveId;
use crate::comm::Comm;
use crate::error::Violation;
use crate::name::Name;
use crate::peer::Peer;
use crate::receive::Receive;
use crate::send::Stage;
use crate::wire::{Demand, Grant};
use crate::{Config, Io, MAX_RAILS, MAX_SENDS, Node, PeerId};

/// How many grants in a row a sender wastes before it declines them.
const TOLERATED_WASTE: u8 = 8;

/// A receive that the peer has posted.
#[derive(Clone, Copy)]
pub(crate) struct Granted {
    pub receive: ReceiveId,
    pub capacity: u32,
    pub address: u64,
    /// Without it, the message must come in pieces.
    pub is_exposed: bool,
    /// By the peer's rail.
    pub keys: [u64; MAX_RAILS],
}

impl Granted {
    #[inline(always)]
    fn new(grant: &Grant, keys: &[u8]) -> Self {
        let keys = keys.as_chunks().0;
        let mut granted = Self {
            receive: grant.receive,
            capacity: grant.capacity,
            address: grant.address,
            is_exposed: !keys.is_empty(),
            keys: [0; MAX_RAILS],
        };
        for (ours, theirs) in granted.keys.iter_mut().zip(keys) {
            *ours = u64::from_le_bytes(*theirs);
        }
        granted
    }

    #[inline]
    pub fn can_take_stripes(&self, size: u32) -> bool {
        self.is_exposed && (1..=self.capacity).contains(&size)
    }
}

impl Comm {
    /// Counts a grant that its message did without.
    #[inline(never)]
    pub fn waste_grant<F: DerefMut<Target = [u8]>>(
        &mut self,
        peer: &mut Peer<F>,
        io: &mut impl Io<Frame = F>,
    ) {
        self.wasted_grants = self.wasted_grants.saturating_add(1);
        // An unfinished send may count on a grant that is not yet made.
        if self.wants_grants && self.wasted_grants >= TOLERATED_WASTE && self.sends.is_empty() {
            self.state_demand(false, peer, io);
        }
    }

    /// A message has use for a grant. Returns whether that is news for the peer, to be flushed.
    #[inline(always)]
    pub fn want_grants<F: DerefMut<Target = [u8]>>(
        &mut self,
        peer: &mut Peer<F>,
        io: &mut impl Io<Frame = F>,
    ) -> bool {
        self.wasted_grants = 0;
        let is_news = !self.wants_grants;
        if is_news {
            self.state_demand(true, peer, io);
        }
        is_news
    }

    #[cold]
    fn state_demand<F: DerefMut<Target = [u8]>>(
        &mut self,
        wanted: bool,
        peer: &mut Peer<F>,
        io: &mut impl Io<Frame = F>,
    ) {
        self.wants_grants = wanted;
        let (comm, wanted) = (self.remote, wanted.into());
        peer.outbox.push(io, Demand { comm, wanted }, 0);
    }
}

impl<F: DerefMut<Target = [u8]>> Peer<F> {
    #[inline(always)]
    pub fn push_grant(
        &mut self,
        io: &mut impl Io<Frame = F>,
        config: &Config,
        comm: &Comm,
        (id, receive): (ReceiveId, &mut Receive),
    ) {
        let (name, capacity) = (receive.name, receive.capacity);
        let again = std::mem::replace(&mut receive.granted, true);
        if !again && comm.trace.is_recording() {
            let traced = Traced {
                rail: self.primary_rail(),
                bytes: capacity,
                seq: name.number(),
            };
            receive.grant_span = Some(comm.trace.begin(Range::WriteCtrlStart, traced));
        }
        let mut keys = [0; MAX_RAILS];
        let rails = if receive.copied {
            0
        } else {
            config.addresses.len()
        };
        let keys = &mut keys[..rails];
        let address = if receive.copied || capacity == 0 {
            0
        } else {
            io.expose(receive.buffer, keys)
        };
        let grant = Grant {
            comm: comm.remote,
            tag: name.tag(),
            index: name.index(),
            receive: id,
            capacity,
            again: again.into(),
            address,
        };
        let keys = keys.as_bytes();
        self.outbox
            .push(io, grant, keys.len())
            .copy_from_slice(keys);
    }
}

impl<I: Io> Node<I> {
    pub(crate) fn grant(&mut self, id: ReceiveId) {
        let receive = &mut self.receives[id];
        let comm = &self.comms[receive.comm];
        let peer = &mut self.peers[comm.peer];
        peer.push_grant(&mut self.io, &self.config, comm, (id, receive));
        peer.schedule(&mut self.unflushed);
    }

    #[cold]
    pub(crate) fn on_demand(&mut self, peer: PeerId, demand: Demand) {
        let Some(comm) = self.comms.addressed(peer, demand.comm) else {
            return;
        };
        comm.wants_grants = demand.wanted != 0;
        let is_owed = |id: &ReceiveId| {
            let receive = &self.receives[*id];
            comm.wants_grants && !receive.granted && !self.peers[peer].is_eager(receive.capacity)
        };
        let owed: Vec<_> = comm.receives.iter().copied().filter(is_owed).collect();
        owed.into_iter().for_each(|id| self.grant(id));
    }

    #[inline(never)]
    pub(crate) fn on_grant(
        &mut self,
        id: PeerId,
        grant: Grant,
        keys: &[u8],
    ) -> Result<(), Violation> {
        let Some(comm) = self.comms.addressed(id, grant.comm) else {
            return Ok(());
        };
        if keys.len() > size_of::<[u64; MAX_RAILS]>() || !keys.len().is_multiple_of(8) {
            return Err(Violation("a grant with malformed keys"));
        }
        if keys.is_empty() && self.peers[id].copying.is_none() {
            return Err(Violation("a grant that asks to copy GPU memory"));
        }
        let name = Name::new(grant.tag, grant.index);
        if comm.trace.is_recording() {
            let traced = Traced {
                rail: self.peers[id].primary_rail(),
                bytes: grant.capacity,
                seq: name.number(),
            };
            comm.trace.mark(Mark::SendCtrlRecv, traced);
        }
        let granted = Granted::new(&grant, keys);
        comm.expects_stripes = granted.is_exposed;
        if !name.precedes(comm.stream(name.tag()).next) {
            if grant.again != 0
                && let Some(held) = comm.grants.get_mut(name)
            {
                *held = granted;
            } else if comm.grants.len() < MAX_SENDS {
                comm.grants.push(name, granted);
            } else {
                return Err(Violation("too many grants"));
            }
        } else if let Some(&mut send) = comm.sends.get_mut(name) {
            match &mut self.sends[send].stage {
                Stage::Waiting { .. } => self.start(id, send, &granted),
                Stage::Striped(striping) if granted.is_exposed => {
                    striping.grant.keys = granted.keys
                }
                _ => {}
            }
        } else {
            comm.waste_grant(&mut self.peers[id], &mut self.io);
            self.peers[id].schedule(&mut self.unflushed);
        }
        Ok(())
    }
}
