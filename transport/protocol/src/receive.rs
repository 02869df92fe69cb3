//! A message's way in: matching it with its buffer, granting the buffer, and filling it by copy.

use ofi_tracing::{Fields as Traced, Mark, Span};

use crate::arena::{Arena, ReceiveId};
use crate::comm::Comm;
use crate::error::Violation;

use crate::name::Name;
use crate::wire::{Ask, Eager, Piece};
use crate::{Buffer, CommId, Copying, Failed, Io, MAX_SENDS, Node, PeerId, Request};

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
    pub copied: bool,
    pub granted: bool,
    pub grant_span: Option<Span>,
    /// The message's size, once a granted message has told it.
    pub size: Option<u32>,
    filled: u32,
    /// A bit for each stripe that has landed, for each stripe that there is, and for each rail used.
    pub landed: u8,
    pub stripes: u8,
    pub rails: u8,
}

impl Receive {
    /// The message's size, if every stripe of it has landed.
    #[inline]
    pub fn whole_size(&self) -> Option<u32> {
        self.size
            .filter(|_| self.landed != 0 && self.landed == self.stripes)
    }

    /// Whether the fabric may write to the buffer.
    #[inline]
    pub fn is_exposed(&self) -> bool {
        self.granted && !self.copied
    }
}

impl Arena<ReceiveId, Receive> {
    #[inline(always)]
    pub fn finish(&mut self, io: &mut impl Io, comm: &mut Comm, id: ReceiveId, size: u32) {
        let receive = self.remove(id).expect("a posted receive");
        comm.receives.take(receive.name);
        if let Some(span) = receive.grant_span {
            comm.trace.end(span, 0);
        }
        io.finish(receive.request, receive.position, size, receive.rails);
    }
}

impl Comm {
    #[inline(never)]
    fn keep_early(&mut self, name: Name, bytes: &[u8], spare_buffers: &mut Vec<Vec<u8>>) {
        let mut copy = spare_buffers.pop().unwrap_or_default();
        bytes.clone_into(&mut copy);
        let (size, bytes) = (bytes.len() as u32, Some(copy));
        (self.stream(name.tag()).early).push(name, Early { size, bytes });
    }
}

/// A message that came before its receive: all of it, or only the request for a grant.
pub(crate) struct Early {
    pub size: u32,
    pub bytes: Option<Vec<u8>>,
}

/// What became of a buffer whose message may have come before it.
enum Met {
    Nothing,
    Ask,
    /// It is done.
    Message,
    /// The request has failed through `Io::fail`.
    Failure,
}

impl<I: Io> Node<I> {
    /// Posts a group. `flagged` says that the GPU polls flags in the buffers as they fill.
    /// The caller keeps at most `MAX_RECEIVES` groups unfinished on a comm. False means "try again".
    #[inline(always)]
    pub fn receive(
        &mut self,
        id: CommId,
        group: &[Posting],
        flagged: bool,
        request: Request,
    ) -> Result<bool, Failed> {
        if !self.receives.has_room_for(group.len()) {
            return Ok(false);
        }
        // The usual group is compiled apart, without the loop.
        if let [only] = group {
            return self.post(id, only, flagged, request, 0).map(|_| true);
        }
        for (position, posting) in (0..).zip(group) {
            if !self.post(id, posting, flagged, request, position)? {
                break;
            }
        }
        Ok(true)
    }

    /// Posts one buffer. Its grant waits for the caller's next poll or send, which may have more
    /// to say. False if the request has failed through `Io::fail`, and so must not be refused as well.
    #[inline(always)]
    fn post(
        &mut self,
        id: CommId,
        &Posting {
            buffer,
            capacity,
            tag,
        }: &Posting,
        flagged: bool,
        request: Request,
        position: u8,
    ) -> Result<bool, Failed> {
        let mut comm = self.comms.get_mut(id).ok_or(Failed)?;
        let stream = comm.stream(tag);
        let (name, mut asked) = (stream.next.advance(), false);
        if !stream.early.is_empty() || comm.failure.is_some() {
            match self.meet_early(
                id,
                name,
                Posting {
                    buffer,
                    capacity,
                    tag,
                },
                request,
                position,
            )? {
                Met::Nothing => {}
                Met::Ask => asked = true,
                Met::Message => return Ok(true),
                Met::Failure => return Ok(false),
            }
            comm = &mut self.comms[id];
        }
        let peer = &mut self.peers[comm.peer];
        let eager = peer.is_eager(capacity);
        let is_guarded = |copying: Copying| flagged || capacity < copying.guarded_below;
        let copied = eager || peer.copying.is_some_and(is_guarded);
        let receive = self.receives.insert_with(|_| Receive {
            comm: id,
            name,
            buffer,
            capacity,
            request,
            position,
            copied,
            granted: false,
            grant_span: None,
            size: None,
            filled: 0,
            landed: 0,
            stripes: 0,
            rails: 0,
        });
        comm.receives.push(name, receive.0);
        if asked || (!eager && comm.wants_grants) {
            peer.push_grant(&mut self.io, &self.config, comm, receive);
            if !asked && comm.receives.len() > 1 {
                peer.hold_grant(&mut self.unflushed);
            } else {
                peer.schedule(&mut self.unflushed);
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn meet_early(
        &mut self,
        id: CommId,
        name: Name,
        posting: Posting,
        request: Request,
        position: u8,
    ) -> Result<Met, Failed> {
        let comm = &mut self.comms[id];
        let mut met = Met::Nothing;
        if let Some(Early { size, bytes }) = comm.stream(name.tag()).early.take(name) {
            let (peer, fits) = (comm.peer, size <= posting.capacity);
            if let Some(bytes) = bytes {
                if fits {
                    self.io.place(&bytes, posting.buffer);
                    self.io.finish(request, position, size, 0);
                }
                self.consume_early(peer, bytes);
                if fits {
                    return Ok(Met::Message);
                }
            } else {
                comm.early_asks -= 1;
                met = Met::Ask;
            }
            if !fits && self.refuse_oversize(id, size, posting.capacity, request) {
                return Ok(Met::Failure);
            }
        }
        if self.comms[id].failure.is_none() {
            return Ok(met);
        }
        // The rest of the group took no names, so later buffers would get its messages.
        self.discard_early(id);
        Err(Failed)
    }

    /// Returns whether that has failed the request, since an earlier buffer of its group is posted.
    #[cold]
    fn refuse_oversize(&mut self, id: CommId, size: u32, capacity: u32, request: Request) -> bool {
        let newest = self.comms[id].receives.iter().next_back();
        let begun = newest.is_some_and(|&other| self.receives[other].request == request);
        self.abort_oversize(id, size, capacity);
        self.discard_early(id);
        begun
    }

    /// Gives back an early message's credit, and keeps its buffer.
    fn consume_early(&mut self, id: PeerId, bytes: Vec<u8>) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.credit.consume(bytes.len() as u32);
            if peer.must_acknowledge() {
                self.flush_unless_bursting(id);
            }
        }
        if self.spare_buffers.len() < SPARE_BUFFERS {
            self.spare_buffers.push(bytes);
        }
    }

    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        peer: PeerId,
        eager: Eager,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (name, size) = (Name::new(eager.tag, eager.index), bytes.len() as u32);
        let sender = &mut self.peers[peer];
        if !sender.may_be_eager(size) || !sender.credit.receive(size) {
            return Err(Violation("an eager message beyond its limits"));
        }
        let Some(comm) = self.comms.addressed(peer, eager.comm) else {
            sender.credit.consume(size);
            sender.acknowledge_if_due(&mut self.unflushed);
            return Ok(());
        };
        if comm.trace.is_recording() {
            let traced = Traced {
                rail: sender.primary_rail(),
                bytes: size,
                seq: name.number(),
            };
            comm.trace.mark(Mark::EagerRecv, traced);
        }
        let Some(&mut id) = comm.receives.get_mut(name) else {
            comm.keep_early(name, bytes, &mut self.spare_buffers);
            return Ok(());
        };
        sender.credit.consume(size);
        sender.acknowledge_if_due(&mut self.unflushed);
        let receive = &self.receives[id];
        if size > receive.capacity {
            self.abort_oversize(eager.comm, size, receive.capacity);
        } else {
            self.io.place(bytes, receive.buffer);
            self.receives.finish(&mut self.io, comm, id, size);
        }
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn on_ask(&mut self, peer: PeerId, ask: Ask) -> Result<(), Violation> {
        let Some(comm) = self.comms.addressed(peer, ask.comm) else {
            return Ok(());
        };
        let (name, size) = (Name::new(ask.tag, ask.index), ask.size);
        if let Some(&mut id) = comm.receives.get_mut(name) {
            let receive = &self.receives[id];
            if size > receive.capacity {
                self.abort_oversize(ask.comm, size, receive.capacity);
            } else if !receive.granted {
                self.grant(id);
            }
        } else if !name.precedes(comm.stream(name.tag()).next) {
            if comm.early_asks == MAX_SENDS {
                return Err(Violation("too many waiting sends"));
            }
            comm.early_asks += 1;
            (comm.stream(name.tag()).early).push(name, Early { size, bytes: None });
        }
        Ok(())
    }

    #[inline(never)]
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
            let comm = &mut self.comms[piece.comm];
            (self.receives).finish(&mut self.io, comm, piece.receive, piece.size);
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

    /// Fails a comm's unfinished receives. Nothing may be on its way to them.
    pub(crate) fn drop_receives(&mut self, comm: CommId) {
        let mut failed = None;
        for id in self.comms[comm].receives.drain() {
            let receive = self.receives.remove(id).expect("listed by its comm");
            // A group's buffers are neighbours, and share one request.
            if failed.replace(receive.request) != Some(receive.request) {
                self.io.fail(receive.request);
            }
        }
    }
}
