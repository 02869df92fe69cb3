//! A message's way out: eagerly in a frame, or, once granted, in pieces or in stripes.

use ofi_tracing::{Fields as Traced, Mark, Range, Span};
use zerocopy::IntoBytes;

use crate::arena::{ReceiveId, SendId};
use crate::comm::{Comm, Name, take_first};
use crate::error::Violation;
use crate::peer::Peer;
use crate::stripe::Striping;
use crate::wire::{Ask, Eager, Fields, Grant, Header, Piece};
use crate::{Buffer, CommId, Error, Io, MAX_RAILS, MAX_SENDS, Node, PeerId, Request, precedes};

pub(crate) struct Send {
    pub comm: CommId,
    pub name: Name,
    pub buffer: Buffer,
    pub size: u32,
    pub request: Request,
    pub stage: Stage,
}

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation per message"
)]
pub(crate) enum Stage {
    /// For a grant, since the given tick.
    Waiting {
        since: u32,
        asked: bool,
    },
    /// Has its credit, and waits for room in the channel.
    Eager,
    Pieces {
        receive: ReceiveId,
        copied: u32,
    },
    Striped(Striping),
}

impl Send {
    pub fn is_striped(&self) -> bool {
        matches!(self.stage, Stage::Striped(_))
    }

    pub fn traced(&self, rail: u8, bytes: u32) -> Traced {
        Traced {
            rail,
            bytes,
            seq: self.name.number(),
        }
    }
}

/// A receive that the peer has posted.
#[derive(Clone, Copy)]
pub(crate) struct Granted {
    name: Name,
    pub receive: ReceiveId,
    pub capacity: u32,
    pub address: u64,
    /// By the peer's rail. `None` asks for pieces.
    pub keys: Option<[u64; MAX_RAILS]>,
}

impl Granted {
    /// From this size, two copies on the callers' threads cost more than an acknowledgement.
    const DIRECT_FROM: u32 = 32 << 10;

    fn suits_eager(&self, size: u32) -> bool {
        size <= self.capacity && (size < Self::DIRECT_FROM || self.keys.is_none())
    }
}

/// A send that is wholly copied into frames, and is done when the last of them has left.
pub(crate) struct Departing {
    frame: u32,
    comm: CommId,
    request: Request,
    size: u32,
    span: Span,
}

impl<F: std::ops::DerefMut<Target = [u8]>> Peer<F> {
    #[inline]
    fn copy_eager(&mut self, io: &mut impl Io<Frame = F>, comm: &Comm, send: &Send) {
        let eager = Eager {
            comm: comm.remote,
            tag: send.name.tag,
            index: send.name.index,
        };
        let room = self.outbox.push(io, eager, send.size as usize);
        io.read(send.buffer, room);
        self.await_departure(comm, send);
    }

    #[inline]
    fn await_departure(&mut self, comm: &Comm, send: &Send) {
        let frame = self.outbox.newest();
        let span = comm.trace.begin(
            Range::SendEager,
            send.traced(self.primary_rail(), send.size),
        );
        self.last_vital = Some(frame);
        self.departing.push_back(Departing {
            frame,
            comm: send.comm,
            request: send.request,
            size: send.size,
            span,
        });
    }

    #[inline]
    pub fn primary_rail(&self) -> u8 {
        self.primary
            .and_then(|index| self.routes.get(index))
            .map_or(0, |route| route.local)
    }
}

impl<I: Io> Node<I> {
    /// The caller keeps at most `MAX_SENDS` unfinished on a comm. False means "try again".
    #[inline]
    pub fn send(
        &mut self,
        id: CommId,
        buffer: Buffer,
        size: u32,
        tag: i32,
        request: Request,
    ) -> Result<bool, Error> {
        let Some(comm) = self.comms.get_mut(id).filter(|comm| comm.failure.is_none()) else {
            return Err(self.failure(id).unwrap_or(Error::Aborted));
        };
        if !self.sends.has_room_for(1) {
            return Ok(false);
        }
        let peer_id = comm.peer;
        let peer = &mut self.peers[peer_id];
        let name = comm.stream(tag).take_name();
        let grant = take_first(&mut comm.grants, |grant| grant.name == name);
        let eager = peer.is_eager(size)
            && grant.is_none_or(|grant| grant.suits_eager(size))
            && peer.credit.spend(size);
        let stage = if eager {
            Stage::Eager
        } else {
            Stage::Waiting {
                since: self.ticks,
                asked: false,
            }
        };
        let send = Send {
            comm: id,
            name,
            buffer,
            size,
            request,
            stage,
        };
        if eager && peer.to_copy.is_empty() && peer.outbox.has_room() {
            peer.copy_eager(&mut self.io, comm, &send);
            self.flush_unless_bursting(peer_id);
            return Ok(true);
        }
        let send = self.sends.insert(send);
        comm.sends.push_back(send);
        if eager {
            peer.to_copy.push_back(send);
            self.flush_unless_bursting(peer_id);
        } else if let Some(grant) = grant {
            self.start(send, &grant);
            self.flush_now(peer_id);
        } else if peer.is_eager(size) {
            // A receive this small is not granted unasked.
            self.ask(send);
            self.flush_unless_bursting(peer_id);
        }
        Ok(true)
    }

    fn ask(&mut self, id: SendId) {
        let send = &mut self.sends[id];
        send.stage = Stage::Waiting {
            since: self.ticks,
            asked: true,
        };
        let comm = &self.comms[send.comm];
        let ask = Ask {
            comm: comm.remote,
            tag: send.name.tag,
            index: send.name.index,
            size: send.size,
        };
        self.tell(comm.peer, ask, &[]);
    }

    /// A large send normally gets its grant unasked. It asks only when it has waited, in case
    /// its receive is too small and so was never granted.
    pub(crate) fn ask_for_overdue(&mut self) {
        let overdue = |send: &Send| matches!(send.stage, Stage::Waiting { since, asked: false } if self.ticks - since > 1);
        for id in self.sends.ids_where(overdue) {
            self.ask(id);
        }
    }

    pub(crate) fn on_grant(
        &mut self,
        peer: PeerId,
        grant: Grant,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let Some(comm) = self.comms.addressed(peer, grant.comm) else {
            return Ok(());
        };
        let mut keys = [0; MAX_RAILS];
        keys.as_mut_bytes()
            .get_mut(..payload.len())
            .ok_or(Violation("a grant with too many keys"))?
            .copy_from_slice(payload);
        let name = Name {
            tag: grant.tag,
            index: grant.index,
        };
        let keys = (!payload.is_empty()).then_some(keys);
        let granted = Granted {
            name,
            receive: grant.receive,
            capacity: grant.capacity,
            address: grant.address,
            keys,
        };
        let sender = &self.peers[peer];
        if keys.is_none() && sender.copying.is_none() {
            return Err(Violation("a grant that asks to copy GPU memory"));
        }
        comm.trace.mark(
            Mark::SendCtrlRecv,
            Traced {
                rail: sender.primary_rail(),
                bytes: grant.capacity,
                seq: name.number(),
            },
        );
        if !precedes(name.index, comm.stream(name.tag).next) {
            // A grant comes again when its keys change.
            if let Some(held) = comm.grants.iter_mut().find(|held| held.name == name) {
                *held = granted;
            } else if comm.grants.len() < MAX_SENDS {
                comm.grants.push_back(granted);
            } else {
                return Err(Violation("too many grants"));
            }
        } else if let Some(&id) = comm.sends.iter().find(|&&id| self.sends[id].name == name) {
            match &mut self.sends[id].stage {
                Stage::Waiting { .. } => self.start(id, &granted),
                Stage::Striped(striping) => striping.grant.keys = keys.or(striping.grant.keys),
                Stage::Eager | Stage::Pieces { .. } => {}
            }
        }
        Ok(())
    }

    fn start(&mut self, id: SendId, grant: &Granted) {
        let send = &mut self.sends[id];
        if send.size > grant.capacity {
            let (comm, size) = (send.comm, send.size);
            return self.abort_oversize(comm, size, grant.capacity);
        }
        let peer_id = self.comms[send.comm].peer;
        let peer = &mut self.peers[peer_id];
        peer.schedule(&mut self.unflushed);
        if grant.keys.is_none() || send.size == 0 {
            send.stage = Stage::Pieces {
                receive: grant.receive,
                copied: 0,
            };
            peer.to_copy.push_back(id);
        } else {
            send.stage = Stage::Striped(Striping::new(*grant));
            self.place_or_wait(peer_id, id);
        }
    }

    /// Copies waiting sends into the channel while it has room.
    pub(crate) fn copy_waiting(&mut self, peer: PeerId) {
        let peer = &mut self.peers[peer];
        while peer.outbox.has_room()
            && let Some(&id) = peer.to_copy.front()
        {
            let send = &mut self.sends[id];
            let comm = &mut self.comms[send.comm];
            if let Stage::Pieces { receive, copied } = &mut send.stage {
                // Whole words, so that no piece ends between an LL flag and its data.
                let longest = (peer.outbox.capacity - Header::SIZE - Piece::SIZE) as u32 & !7;
                let len = longest.min(send.size - *copied);
                let piece = Piece {
                    comm: comm.remote,
                    receive: *receive,
                    size: send.size,
                };
                let room = peer.outbox.push(&mut self.io, piece, len as usize);
                self.io.read(send.buffer.at(*copied), room);
                *copied += len;
                if *copied < send.size {
                    continue;
                }
                peer.await_departure(comm, send);
            } else {
                peer.copy_eager(&mut self.io, comm, send);
            }
            peer.to_copy.pop_front();
            take_first(&mut comm.sends, |&other| other == id);
            self.sends.remove(id);
        }
    }

    #[inline]
    pub(crate) fn finish_departed(&mut self, peer: PeerId) {
        let peer = &mut self.peers[peer];
        while let Some(done) = peer
            .departing
            .front()
            .filter(|send| peer.outbox.has_departed(send.frame))
        {
            if done.span != Span::default() {
                self.comms[done.comm].trace.end(done.span, done.size);
            }
            self.io.finish(done.request, 0, done.size, 0);
            peer.departing.pop_front();
        }
    }

    /// Ends a comm's unfinished sends.
    pub(crate) fn drop_sends(&mut self, comm_id: CommId) {
        let comm = &mut self.comms[comm_id];
        let peer_id = comm.peer;
        let sends = std::mem::take(&mut comm.sends);
        comm.grants.clear();
        let peer = &mut self.peers[peer_id];
        peer.to_copy.retain(|id| !sends.contains(id));
        peer.unplaced.retain(|id| !sends.contains(id));
        peer.departing.retain(|send| {
            if send.comm == comm_id {
                self.io.fail(send.request);
            }
            send.comm != comm_id
        });
        for id in sends {
            let send = self.sends.remove(id).expect("listed by its comm");
            // A receiver that has everything may close before our own completions are read.
            if matches!(&send.stage, Stage::Striped(striping) if striping.has_arrived()) {
                self.io.finish(send.request, 0, send.size, 0);
            } else {
                self.io.fail(send.request);
            }
            match send.stage {
                Stage::Eager => self.peers[peer_id].credit.refund(send.size),
                Stage::Striped(striping) => self.orphan_stripes(&striping),
                Stage::Waiting { .. } | Stage::Pieces { .. } => {}
            }
        }
    }
}
