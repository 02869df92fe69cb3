//! A message's way in: matching it with its buffer, granting the buffer, and filling it by copy.

use ofi_tracing::{Fields as Traced, Mark, Range, Span};
use zerocopy::IntoBytes;

use crate::arena::ReceiveId;
use crate::comm::{Name, take_first};
use crate::error::Violation;
use crate::wire::{Ask, Eager, Grant, Piece};
use crate::{Buffer, CommId, Error, Io, MAX_RAILS, MAX_SENDS, Node, PeerId, Request, precedes};

/// How many idle buffers for early messages are kept.
const SPARE_BUFFERS: usize = 256;

/// One buffer of a grouped receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Posting {
    pub buffer: Buffer,
    pub capacity: u32,
    pub tag: i32,
}

pub(crate) struct Receive {
    pub comm: CommId,
    pub name: Name,
    pub buffer: Buffer,
    pub capacity: u32,
    request: Request,
    position: u8,
    /// Only `Io::place` may write to the buffer.
    copied: bool,
    granted: bool,
    grant_span: Span,
    /// The message's size, once a granted message has told it.
    pub size: Option<u32>,
    filled: u32,
    /// A bit for each stripe that has landed, for each stripe that there is, and for each rail used.
    pub landed: u8,
    pub stripes: u8,
    pub rails: u8,
}

impl Receive {
    /// Whether the fabric may write to the buffer.
    pub fn is_exposed(&self) -> bool {
        self.granted && !self.copied
    }
}

/// A message that came before its receive: all of it, or only the request for a grant.
pub(crate) struct Early {
    index: u32,
    pub size: u32,
    pub bytes: Option<Vec<u8>>,
}

impl<I: Io> Node<I> {
    /// Posts a group. `flagged` says that the GPU polls flags in the buffers as they fill.
    /// The caller keeps at most `MAX_RECEIVES` groups unfinished on a comm. False means "try again".
    #[inline]
    pub fn receive(
        &mut self,
        id: CommId,
        group: &[Posting],
        flagged: bool,
        request: Request,
    ) -> Result<bool, Error> {
        let peer = self.comms.get(id).ok_or(Error::Aborted)?.peer;
        if !self.receives.has_room_for(group.len()) {
            return Ok(false);
        }
        for (position, posting) in group.iter().enumerate() {
            let posted = self.post(id, posting, flagged, request, position as u8);
            if !matches!(posted, Ok(true)) {
                // The rest of the group took no names, so later buffers would get its messages.
                self.discard_early(id);
                return posted.map(|_| true);
            }
        }
        if self.peers.get(peer).is_some_and(|peer| peer.scheduled) {
            self.flush_unless_bursting(peer);
        }
        Ok(true)
    }

    /// False if the request has failed through `Io::fail`, and so must not be refused as well.
    #[inline]
    fn post(
        &mut self,
        id: CommId,
        posting: &Posting,
        flagged: bool,
        request: Request,
        position: u8,
    ) -> Result<bool, Error> {
        let &Posting {
            buffer,
            capacity,
            tag,
        } = posting;
        let comm = &mut self.comms[id];
        let stream = comm.stream(tag);
        let name = stream.take_name();
        let mut asked = false;
        if let Some(early) = take_first(&mut stream.early, |early| early.index == name.index) {
            asked = early.bytes.is_none();
            comm.early_asks -= usize::from(asked);
            let size = early.size;
            if let Some(bytes) = early.bytes {
                self.take_early(id, bytes, posting);
            }
            if size > capacity {
                let newest = self.comms[id].receives.back();
                let begun =
                    newest.is_some_and(|&(_, other)| self.receives[other].request == request);
                self.abort_oversize(id, size, capacity);
                if begun {
                    return Ok(false);
                }
            } else if !asked {
                self.io.finish(request, position, size, 0);
                return Ok(true);
            }
        }
        let comm = &mut self.comms[id];
        if let Some(failure) = &comm.failure {
            return Err(failure.clone());
        }
        let peer = &self.peers[comm.peer];
        let eager = peer.is_eager(capacity);
        let copied = eager
            || peer
                .copying
                .is_some_and(|copying| flagged || capacity < copying.guarded_below);
        let receive = self.receives.insert(Receive {
            comm: id,
            name,
            buffer,
            capacity,
            request,
            position,
            copied,
            granted: false,
            grant_span: Span::default(),
            size: None,
            filled: 0,
            landed: 0,
            stripes: 0,
            rails: 0,
        });
        comm.receives.push_back((name, receive));
        if asked || !eager {
            self.grant(receive);
        }
        Ok(true)
    }

    /// Places an early message if it fits, and gives back its credit.
    fn take_early(&mut self, id: CommId, bytes: Vec<u8>, posting: &Posting) {
        if bytes.len() <= posting.capacity as usize {
            self.io.place(&bytes, posting.buffer);
        }
        if let Some(peer) = self.peers.get_mut(self.comms[id].peer) {
            peer.credit.consume(bytes.len() as u32);
            if peer.must_acknowledge() {
                peer.schedule(&mut self.unflushed);
            }
        }
        if self.spare_buffers.len() < SPARE_BUFFERS {
            self.spare_buffers.push(bytes);
        }
    }

    pub(crate) fn grant(&mut self, id: ReceiveId) {
        let receive = &mut self.receives[id];
        let comm = &self.comms[receive.comm];
        let (Name { tag, index }, capacity) = (receive.name, receive.capacity);
        if !std::mem::replace(&mut receive.granted, true) {
            let rail = self.peers[comm.peer].primary_rail();
            receive.grant_span = comm.trace.begin(
                Range::WriteCtrlStart,
                Traced {
                    rail,
                    bytes: capacity,
                    seq: receive.name.number(),
                },
            );
        }
        let mut keys = [0; MAX_RAILS];
        let keys = &mut keys[..if receive.copied {
            0
        } else {
            self.config.addresses.len()
        }];
        let address = if receive.copied || capacity == 0 {
            0
        } else {
            self.io.expose(receive.buffer, keys)
        };
        let grant = Grant {
            comm: comm.remote,
            tag,
            index,
            receive: id,
            capacity,
            address,
        };
        self.tell(comm.peer, grant, keys.as_bytes());
    }

    #[inline]
    pub(crate) fn on_eager(
        &mut self,
        peer: PeerId,
        eager: Eager,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (name, size) = (
            Name {
                tag: eager.tag,
                index: eager.index,
            },
            bytes.len() as u32,
        );
        let sender = &mut self.peers[peer];
        if !sender.is_eager(size) || !sender.credit.receive(size) {
            return Err(Violation("an eager message beyond its limits"));
        }
        let Some(comm) = self.comms.addressed(peer, eager.comm) else {
            sender.credit.consume(size);
            return Ok(());
        };
        comm.trace.mark(
            Mark::EagerRecv,
            Traced {
                rail: sender.primary_rail(),
                bytes: size,
                seq: name.number(),
            },
        );
        let Some(&(_, id)) = comm.receives.iter().find(|(posted, _)| *posted == name) else {
            let mut copy = self.spare_buffers.pop().unwrap_or_default();
            bytes.clone_into(&mut copy);
            comm.stream(name.tag).early.push_back(Early {
                index: name.index,
                size,
                bytes: Some(copy),
            });
            return Ok(());
        };
        sender.credit.consume(size);
        let &Receive {
            buffer, capacity, ..
        } = &self.receives[id];
        if size > capacity {
            self.abort_oversize(eager.comm, size, capacity);
        } else {
            self.io.place(bytes, buffer);
            self.finish_receive(id, size);
        }
        Ok(())
    }

    pub(crate) fn on_ask(&mut self, peer: PeerId, ask: Ask) -> Result<(), Violation> {
        let Some(comm) = self.comms.addressed(peer, ask.comm) else {
            return Ok(());
        };
        let name = Name {
            tag: ask.tag,
            index: ask.index,
        };
        if let Some(&(_, id)) = comm.receives.iter().find(|(posted, _)| *posted == name) {
            let &Receive {
                capacity, granted, ..
            } = &self.receives[id];
            if ask.size > capacity {
                self.abort_oversize(ask.comm, ask.size, capacity);
            } else if !granted {
                self.grant(id);
            }
        } else if !precedes(name.index, comm.stream(name.tag).next) {
            if comm.early_asks == MAX_SENDS {
                return Err(Violation("too many waiting sends"));
            }
            comm.early_asks += 1;
            comm.stream(name.tag).early.push_back(Early {
                index: name.index,
                size: ask.size,
                bytes: None,
            });
        }
        Ok(())
    }

    pub(crate) fn on_piece(
        &mut self,
        peer: PeerId,
        piece: Piece,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let copies = self.peers[peer].copying.is_some();
        let Some(receive) = self.learn_size(peer, piece.comm, piece.receive, piece.size)? else {
            return Ok(());
        };
        let (into, len) = (receive.buffer.at(receive.filled), bytes.len() as u32);
        if len > piece.size - receive.filled || (len > 0 && !copies) {
            return Err(Violation("a piece outside its message"));
        }
        receive.filled += len;
        let (complete, seq) = (receive.filled == piece.size, receive.name.number());
        self.io.place(bytes, into);
        let rail = self.peers[peer].primary_rail();
        self.comms[piece.comm].trace.mark(
            Mark::EagerRecv,
            Traced {
                rail,
                bytes: len,
                seq,
            },
        );
        if complete {
            self.finish_receive(piece.receive, piece.size);
        }
        Ok(())
    }

    /// Checks a record about a granted receive, and notes the message's size. `None` if the comm
    /// has ended.
    pub(crate) fn learn_size(
        &mut self,
        peer: PeerId,
        comm: CommId,
        id: ReceiveId,
        size: u32,
    ) -> Result<Option<&mut Receive>, Violation> {
        if self.comms.addressed(peer, comm).is_none() {
            return Ok(None);
        }
        let receive = self
            .receives
            .get_mut(id)
            .filter(|receive| receive.comm == comm && receive.granted);
        let receive = receive.ok_or(Violation("data for a receive that was not granted"))?;
        if size > receive.capacity || *receive.size.get_or_insert(size) != size {
            return Err(Violation("a message size that does not fit its receive"));
        }
        Ok(Some(receive))
    }

    #[inline]
    pub(crate) fn finish_receive(&mut self, id: ReceiveId, size: u32) {
        let receive = self.receives.remove(id).expect("a posted receive");
        let comm = &mut self.comms[receive.comm];
        take_first(&mut comm.receives, |&(_, other)| other == id);
        comm.trace.end(receive.grant_span, 0);
        self.io
            .finish(receive.request, receive.position, size, receive.rails);
    }

    /// Fails a comm's unfinished receives. Nothing may be on its way to them.
    pub(crate) fn drop_receives(&mut self, comm: CommId) {
        let mut failed = None;
        for (_, id) in std::mem::take(&mut self.comms[comm].receives) {
            let receive = self.receives.remove(id).expect("listed by its comm");
            // A group's buffers are neighbours, and share one request.
            if failed.replace(receive.request) != Some(receive.request) {
                self.io.fail(receive.request);
            }
        }
    }
}
