//! The sender's side of a large message: its stripes, from planning until each has arrived.

use std::time::Duration;

use arrayvec::ArrayVec;
use ofi_tracing::{Mark, Range, Span};

use crate::arena::SendId;
use crate::comm::take_first;
use crate::outbound::MAX_LINKS;
use crate::plan::{Choice, divide, earliest};
use crate::send::{Granted, Send, Stage};
use crate::wire::{Arrived, Immediate, Landed, MAX_STRIPES, Size, Tagged};
use crate::{
    Buffer, CommId, Delivery, Fault, Io, LinkId, Node, PeerId, Post, StripeId, Target, Transfer,
};

pub(crate) struct Striping {
    pub grant: Granted,
    /// Empty until there is a link to plan with.
    parts: ArrayVec<Part, MAX_STRIPES>,
    /// Parts that the receiver has not reported.
    missing: usize,
}

/// A range of the message. Its bounds never change, so a resend replaces exactly one attempt.
#[derive(Clone, Copy)]
struct Part {
    offset: u32,
    len: u32,
    state: PartState,
}

/// A finished part forgets its stripe, whose id may come round again while the others are under way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PartState {
    NeedsLink,
    Attempt(StripeId),
    Finished,
}

/// One attempt to move a part.
pub(crate) struct Stripe {
    /// `None` for an orphan: nothing waits for it, but the fabric may still read its source.
    send: Option<SendId>,
    pub comm: CommId,
    pub link: LinkId,
    part: usize,
    pub source: Buffer,
    len: u32,
    tag: u64,
    /// The fabric has it, and has not said that it is done with it.
    pub posted: bool,
    progress: Progress,
    span: Span,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    InDoubt,
    /// Known to be in place, and the receiver is being told.
    Delivered,
    Arrived,
}

impl Striping {
    pub fn new(grant: Granted) -> Self {
        Self {
            grant,
            parts: ArrayVec::new(),
            missing: 0,
        }
    }

    /// Whether the receiver has it all, though the fabric may not have said so yet.
    pub fn has_arrived(&self) -> bool {
        self.missing == 0 && !self.parts.is_empty()
    }

    fn attempt(&self, part: usize) -> Option<StripeId> {
        match self.parts.get(part)?.state {
            PartState::Attempt(id) => Some(id),
            PartState::NeedsLink | PartState::Finished => None,
        }
    }

    fn immediate(&self, part: usize, size: u32) -> Immediate {
        Immediate::new(
            self.grant.receive,
            part,
            self.parts.len(),
            size == self.grant.capacity,
        )
    }
}

impl Send {
    fn striping(&mut self) -> &mut Striping {
        match &mut self.stage {
            Stage::Striped(striping) => striping,
            _ => unreachable!("only a striped send has stripes"),
        }
    }
}

impl<I: Io> Node<I> {
    pub(crate) fn place_or_wait(&mut self, peer: PeerId, id: SendId) {
        if !self.peers[peer].unplaced.is_empty() || !self.place(peer, id) {
            let send = &self.sends[id];
            self.comms[send.comm]
                .trace
                .mark(Mark::PendingInsert, send.traced(0, send.size));
            self.peers[peer].unplaced.push_back(id);
        }
    }

    pub(crate) fn place_waiting(&mut self, peer: PeerId) {
        while let Some(&id) = self.peers[peer].unplaced.front()
            && self.place(peer, id)
        {
            let send = &self.sends[id];
            self.comms[send.comm]
                .trace
                .mark(Mark::PendingRemove, send.traced(0, send.size));
            self.peers[peer].unplaced.pop_front();
        }
    }

    /// Gives each part of a send a link. False if there is none.
    fn place(&mut self, peer: PeerId, id: SendId) -> bool {
        let mut choices = ArrayVec::<Choice<LinkId>, MAX_LINKS>::new();
        self.usable_links(peer, &mut choices);
        if choices.is_empty() {
            return false;
        }
        let send = &mut self.sends[id];
        let (comm, size) = (send.comm, send.size);
        let striping = send.striping();
        if !striping.parts.is_empty() {
            for (index, part) in striping
                .parts
                .clone()
                .iter()
                .enumerate()
                .filter(|(_, part)| part.state == PartState::NeedsLink)
            {
                self.attempt(
                    peer,
                    id,
                    index,
                    earliest(&choices, part.len).expect("not empty"),
                );
            }
            return true;
        }
        let stripes = divide(&mut choices, size, self.config.min_stripe);
        let mut offset = 0;
        for &(_, len) in &stripes {
            striping.parts.push(Part {
                offset,
                len,
                state: PartState::NeedsLink,
            });
            offset += len;
        }
        striping.missing = stripes.len();
        if self.config.delivery == Delivery::Immediate && size < striping.grant.capacity {
            let record = Size {
                comm: self.comms[comm].remote,
                receive: striping.grant.receive,
                size,
            };
            self.tell_for_sure(peer, record);
        }
        for (index, &(link, _)) in stripes.iter().enumerate() {
            self.attempt(peer, id, index, link);
        }
        true
    }

    fn attempt(&mut self, peer_id: PeerId, id: SendId, part: usize, link: LinkId) {
        let now = self.rate_clock(peer_id);
        let send = &mut self.sends[id];
        let Part { offset, len, .. } = send.striping().parts[part];
        let (peer, outbound) = (&mut self.peers[peer_id], self.links[link].outbound());
        let route = &mut peer.routes[outbound.route];
        let comm = &self.comms[send.comm];
        let tag = outbound.take(len, self.ticks);
        route.rate.sent(len, now);
        let stripe = self.stripes.insert(Stripe {
            send: Some(id),
            comm: send.comm,
            link,
            part,
            source: send.buffer.at(offset),
            len,
            tag,
            posted: false,
            progress: Progress::InDoubt,
            span: comm
                .trace
                .begin(Range::SendWriteSeg, send.traced(route.local, len)),
        });
        peer.to_post.push_back(stripe);
        let size = send.size;
        let striping = send.striping();
        striping.parts[part].state = PartState::Attempt(stripe);
        if self.config.delivery == Delivery::Tagged {
            let (receive, stripe) = (striping.grant.receive, striping.immediate(part, size));
            let tagged = Tagged {
                comm: comm.remote,
                receive,
                size,
                stripe,
                link: outbound.inbound,
                offset,
                len,
                tag,
            };
            self.tell(peer_id, tagged, &[]);
        }
    }

    /// Rates only serve to choose between routes, so a single route is spared the clock.
    fn rate_clock(&self, peer: PeerId) -> Duration {
        if self.peers[peer].routes.len() > 1 {
            self.io.now()
        } else {
            Duration::ZERO
        }
    }

    /// Hands stripes to the fabric. Returns whether it refused some.
    pub(crate) fn post_stripes(&mut self, peer: PeerId) -> bool {
        let peer = &mut self.peers[peer];
        let mut busy = ArrayVec::<LinkId, MAX_LINKS>::new();
        for remaining in (0..peer.to_post.len()).rev() {
            let id = peer.to_post.pop_front().expect("counted");
            let Some(stripe) = self.stripes.get(id) else {
                continue;
            };
            let (link, outbound) = (stripe.link, self.links[stripe.link].outbound());
            if !outbound.is_up() {
                continue;
            }
            let send = &mut self.sends[stripe.send.expect("an orphan is posted or removed")];
            let (start, size) = (send.buffer.address, send.size);
            let striping = send.striping();
            let immediate = u64::from(striping.immediate(stripe.part, size).0);
            let memory = |immediate| Target::Memory {
                address: striping
                    .grant
                    .address
                    .wrapping_add((stripe.source.address - start) as u64),
                key: striping.grant.keys.as_ref().map_or(0, |keys| {
                    keys[usize::from(peer.routes[outbound.route].remote)]
                }),
                immediate,
            };
            let target = match self.config.delivery {
                Delivery::Immediate => memory(Some(immediate)),
                Delivery::WideImmediate => memory(Some(immediate | u64::from(size) << 32)),
                Delivery::FollowUp => memory(None),
                Delivery::Tagged => Target::Tag(stripe.tag),
            };
            let mut next = peer.to_post.iter().take(remaining.min(MAX_STRIPES));
            let more = outbound.may_batch()
                && next.any(|&next| self.stripes.get(next).is_some_and(|next| next.link == link));
            let transfer = Transfer {
                id,
                source: stripe.source,
                len: stripe.len,
                target,
                more,
            };
            if busy.contains(&link) {
                peer.to_post.push_back(id);
            } else if self.io.transfer(link, transfer) == Post::Busy {
                busy.push(link);
                peer.to_post.push_back(id);
            } else {
                outbound.note_posted(more);
                self.stripes[id].posted = true;
            }
        }
        !busy.is_empty()
    }

    /// The fabric is done with a stripe's source.
    pub fn on_stripe_sent(&mut self, id: StripeId, result: Result<(), Fault>) {
        let stripe = &mut self.stripes[id];
        stripe.posted = false;
        let link = stripe.link;
        match stripe.send {
            None => drop(self.stripes.remove(id)),
            Some(_) if stripe.progress == Progress::Arrived => self.finish_stripe(id),
            Some(send) if result.is_ok() && self.config.delivery == Delivery::FollowUp => {
                stripe.progress = Progress::Delivered;
                let (comm, size) = (&self.comms[stripe.comm], self.sends[send].size);
                let striping = self.sends[send].striping();
                let rail = self.peers[comm.peer].routes[self.links[link].outbound().route]
                    .remote
                    .into();
                let (receive, stripe) = (
                    striping.grant.receive,
                    striping.immediate(stripe.part, size),
                );
                self.tell(
                    comm.peer,
                    Landed {
                        comm: comm.remote,
                        receive,
                        size,
                        stripe,
                        rail,
                    },
                    &[],
                );
            }
            Some(_) => {}
        }
        self.note_completion(link, result);
    }

    pub(crate) fn on_arrived(&mut self, peer: PeerId, arrived: Arrived) {
        let Some(comm) = self.comms.addressed(peer, arrived.comm) else {
            return;
        };
        // A send that has arrived may outlast its receive for so long that the id is used again.
        let found = comm
            .sends
            .iter()
            .find_map(|&send| match &self.sends[send].stage {
                Stage::Striped(striping)
                    if striping.grant.receive == arrived.receive && !striping.has_arrived() =>
                {
                    Some((send, striping.attempt(arrived.stripe as usize)?))
                }
                _ => None,
            });
        let Some((send, id)) = found else {
            return;
        };
        let stripe = &mut self.stripes[id];
        if std::mem::replace(&mut stripe.progress, Progress::Arrived) == Progress::Arrived {
            return;
        }
        self.sends[send].striping().missing -= 1;
        comm.trace.end(stripe.span, stripe.len);
        let (link, len, posted) = (stripe.link, stripe.len, stripe.posted);
        let now = self.rate_clock(peer);
        let peer = &mut self.peers[peer];
        peer.watch.blocked = None;
        if let Some(outbound) = self
            .links
            .get_mut(link)
            .map(|link| link.outbound())
            .filter(|link| link.is_up())
        {
            outbound.relieve(len, self.ticks);
            peer.routes[outbound.route].rate.arrived(len, now);
        }
        if !posted {
            self.finish_stripe(id);
        }
    }

    /// Counts an arrived stripe towards its send.
    fn finish_stripe(&mut self, id: StripeId) {
        let part = self.stripes[id].part;
        let send_id = self.detach(id).expect("not an orphan");
        let send = &mut self.sends[send_id];
        let parts = &mut send.striping().parts;
        parts[part].state = PartState::Finished;
        if parts.iter().all(|part| part.state == PartState::Finished) {
            self.io.finish(send.request, 0, send.size, 0);
            take_first(&mut self.comms[send.comm].sends, |&other| other == send_id);
            self.sends.remove(send_id);
        }
    }

    /// Parts a stripe from its send, and forgets it unless the fabric still has it.
    fn detach(&mut self, id: StripeId) -> Option<SendId> {
        let stripe = self.stripes.get_mut(id)?;
        let send = stripe.send.take();
        if !stripe.posted {
            self.stripes.remove(id);
        }
        send
    }

    /// Lets go of the stripes of a send whose comm has ended, and of links that still carry them.
    pub(crate) fn orphan_stripes(&mut self, striping: &Striping) {
        for id in (0..striping.parts.len()).filter_map(|part| striping.attempt(part)) {
            let &Stripe { link, progress, .. } = &self.stripes[id];
            self.detach(id);
            if progress != Progress::Arrived {
                self.abandon_outbound(link, Fault::Closed);
            }
        }
    }

    /// Sends again what did not arrive over a link that the receiver has fenced.
    pub(crate) fn resend(&mut self, peer: PeerId, link: LinkId, rail: u8) {
        for id in self
            .stripes
            .ids_where(|stripe| stripe.link == link && stripe.send.is_some())
        {
            let &Stripe {
                progress,
                part,
                len,
                span,
                comm,
                ..
            } = &self.stripes[id];
            match progress {
                Progress::Arrived => self.finish_stripe(id),
                Progress::Delivered => {}
                Progress::InDoubt => {
                    let send_id = self.detach(id).expect("selected for its send");
                    let (send, trace) = (&mut self.sends[send_id], &self.comms[comm].trace);
                    trace.abandon(span);
                    trace.mark(Mark::Retry, send.traced(rail, len));
                    send.striping().parts[part].state = PartState::NeedsLink;
                    let peer = &mut self.peers[peer];
                    if !peer.unplaced.contains(&send_id) {
                        peer.unplaced.push_front(send_id);
                    }
                    peer.schedule(&mut self.unflushed);
                }
            }
        }
    }
}
