//! The sender's side of a large message: its stripes, from planning until each has arrived.

use arrayvec::ArrayVec;
use ofi_tracing::{Mark, Range, Span};

use crate::arena::{Arena, SendId};
use crate::comm::Comm;
use crate::grant::Granted;
use crate::name::Name;
use crate::outbound::MAX_LINKS;
use crate::plan::{Choice, divide, earliest};
use crate::send::{Message, Send, Stage};
use crate::wire::{Arrived, Immediate, Landed, MAX_STRIPES, Size, Tagged};
use crate::{
    Buffer, CommId, Delivery, Fault, Io, LinkId, Node, PeerId, Post, StripeId, Target, Transfer,
};

/// A comm that has had this many sends unfinished is in no hurry over as many more acknowledgements.
const CROWD: u8 = 6;

pub(crate) struct Striping {
    pub grant: Granted,
    /// Empty until there is a link to plan with.
    parts: ArrayVec<Part, MAX_STRIPES>,
    /// Parts that the receiver has not reported, and parts that are not finished.
    missing: u8,
    unfinished: u8,
    /// Traces show it as waiting for a link.
    is_pending: bool,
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
    part: u8,
    pub source: Buffer,
    len: u32,
    target: Target,
    immediate: Immediate,
    /// The fabric has it, and has not said that it is done with it.
    pub posted: bool,
    progress: Progress,
    span: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    InDoubt,
    /// Known to be in place, and the receiver is being told.
    Delivered,
    Arrived,
}

impl Striping {
    #[inline(always)]
    pub fn new(grant: &Granted) -> Self {
        Self {
            grant: *grant,
            parts: ArrayVec::new(),
            missing: 0,
            unfinished: 0,
            is_pending: false,
        }
    }

    /// Whether the receiver has it all, though the fabric may not have said so yet.
    pub fn has_arrived(&self) -> bool {
        self.missing == 0 && !self.parts.is_empty()
    }

    #[inline]
    fn attempt(&self, part: usize) -> Option<StripeId> {
        match self.parts.get(part)?.state {
            PartState::Attempt(id) => Some(id),
            PartState::NeedsLink | PartState::Finished => None,
        }
    }
}

impl Arena<SendId, Send> {
    /// Counts an arrived part towards its send, which it may finish.
    #[inline(always)]
    fn finish_part(&mut self, io: &mut impl Io, comm: &mut Comm, id: SendId, part: u8) {
        let (message, striping) = self[id].striping();
        striping.parts[usize::from(part)].state = PartState::Finished;
        striping.unfinished -= 1;
        if striping.unfinished == 0 {
            io.finish(message.request, 0, message.size, 0);
            comm.sends.take(message.name);
            self.remove(id);
        }
    }
}

impl Send {
    #[inline(always)]
    fn striping(&mut self) -> (&Message, &mut Striping) {
        match &mut self.stage {
            Stage::Striped(striping) => (&self.message, striping),
            _ => unreachable!("only a striped send has stripes"),
        }
    }
}

impl Stripe {
    #[inline(always)]
    fn transfer(&self, id: StripeId, more: bool) -> Transfer {
        Transfer {
            id,
            source: self.source,
            len: self.len,
            target: self.target,
            more,
        }
    }
}

impl<I: Io> Node<I> {
    /// Places a send and posts its stripes, unless others are before it. Returns whether that has
    /// left something for a flush.
    #[inline(always)]
    pub(crate) fn place_at_once(&mut self, peer: PeerId, id: SendId) -> bool {
        if self.peers[peer].unplaced.is_empty()
            && let Some(has_work) = self.place(peer, id, true, 0)
        {
            return has_work;
        }
        let size = self.sends[id].message.size;
        self.peers[peer].unplaced.push_back((id, size));
        true
    }

    /// Places together the sends that were granted together, so that they can share doorbells, and
    /// fill the links side by side rather than each be divided.
    pub(crate) fn place_waiting(&mut self, peer: PeerId) {
        let sizes = self.peers[peer]
            .unplaced
            .iter()
            .map(|&(_, size)| u64::from(size));
        let mut behind: u64 = sizes.sum();
        while let Some((id, size)) = self.peers[peer].unplaced.pop_front() {
            behind -= u64::from(size);
            if self.place(peer, id, false, behind).is_none() {
                self.peers[peer].unplaced.push_front((id, size));
                return self.mark_pending(peer);
            }
        }
    }

    #[cold]
    fn mark_pending(&mut self, peer: PeerId) {
        for &(id, size) in &self.peers[peer].unplaced {
            let (message, striping) = self.sends[id].striping();
            if !std::mem::replace(&mut striping.is_pending, true) {
                (self.comms[message.comm].trace).mark(Mark::PendingInsert, message.traced(0, size));
            }
        }
    }

    /// Gives each part of a send that needs one a link, and returns whether there is something to
    /// flush. `None` if there is no link. `behind` is how many bytes will be placed right after it.
    fn place(&mut self, peer_id: PeerId, id: SendId, at_once: bool, behind: u64) -> Option<bool> {
        let mut peer = &mut self.peers[peer_id];
        if peer.wants_links {
            self.open_links(peer_id);
            peer = &mut self.peers[peer_id];
        }
        let mut choices = ArrayVec::<Choice<LinkId>, MAX_LINKS>::new();
        peer.usable_links(&mut self.links, &mut choices);
        if choices.is_empty() {
            return None;
        }
        let (message, striping) = self.sends[id].striping();
        let (comm, size, grant) = (&mut self.comms[message.comm], message.size, &striping.grant);
        if std::mem::take(&mut striping.is_pending) {
            comm.trace
                .mark(Mark::PendingRemove, message.traced(0, size));
        }
        let (delivery, mut has_records) = (self.config.delivery, false);
        let mut links = ArrayVec::<LinkId, MAX_STRIPES>::new();
        if striping.parts.is_empty() {
            let mut offset = 0;
            divide(
                &mut choices,
                size,
                behind,
                self.config.min_stripe,
                |link, len| {
                    let state = PartState::NeedsLink;
                    striping.parts.push(Part { offset, len, state });
                    links.push(link);
                    offset += len;
                },
            );
            (striping.missing, striping.unfinished) = (links.len() as u8, links.len() as u8);
            if delivery == Delivery::Immediate && size < grant.capacity {
                let (comm, receive) = (comm.remote, grant.receive);
                peer.push_vital(
                    &mut self.io,
                    Size {
                        comm,
                        receive,
                        size,
                    },
                );
                has_records = true;
            }
        } else {
            let link_for = |part: &Part| choices[earliest(&choices, part.len)].link;
            links.extend(striping.parts.iter().map(link_for));
        }
        let now = peer.rate_clock(&self.io, &mut None);
        comm.patience = if comm.sends.len() >= CROWD.into() {
            CROWD
        } else {
            comm.patience.saturating_sub(1)
        };
        let (full, patient) = (size == grant.capacity, comm.patience > 0);
        let whole = Immediate::new(grant.receive, links.len(), full, patient);
        for (index, (part, &link)) in striping.parts.iter_mut().zip(&links).enumerate() {
            if part.state != PartState::NeedsLink {
                continue;
            }
            let (offset, len, immediate) = (part.offset, part.len, whole.of_stripe(index));
            let outbound = self.links[link].outbound();
            outbound.take(len, self.ticks);
            let route = &mut peer.routes[outbound.route];
            route.rate.sent(len, now);
            let span =
                (comm.trace).begin_with(Range::SendWriteSeg, || message.traced(route.local, len));
            let target = if delivery == Delivery::Tagged {
                let tag = outbound.next_tag();
                let tagged = Tagged {
                    comm: comm.remote,
                    receive: grant.receive,
                    size,
                    stripe: immediate,
                    link: outbound.inbound,
                    offset,
                    len,
                    tag,
                };
                peer.outbox.push(&mut self.io, tagged, 0);
                has_records = true;
                Target::Tag(tag)
            } else {
                Target::Memory {
                    address: grant.address.wrapping_add(offset.into()),
                    key: grant.keys[usize::from(route.remote)],
                    immediate: delivery.immediate(immediate, size),
                }
            };
            let (stripe_id, stripe) = self.stripes.insert_with(|_| Stripe {
                send: Some(id),
                comm: message.comm,
                link,
                part: index as u8,
                source: message.buffer.at(offset),
                len,
                target,
                immediate,
                posted: false,
                progress: Progress::InDoubt,
                span,
            });
            part.state = PartState::Attempt(stripe_id);
            // An announcement must leave before its stripe.
            stripe.posted = at_once
                && delivery != Delivery::Tagged
                && peer.to_post.is_empty()
                && self.io.transfer(link, &stripe.transfer(stripe_id, false)) != Post::Busy;
            if stripe.posted {
                outbound.note_posted(false);
            } else {
                peer.to_post.push_back((stripe_id, link));
            }
        }
        Some(has_records || !peer.to_post.is_empty() || peer.turn.is_due())
    }

    /// Hands stripes to the fabric. Returns whether it refused some.
    #[inline(never)]
    pub(crate) fn post_stripes(&mut self, peer: PeerId) -> bool {
        let to_post = &mut self.peers[peer].to_post;
        let mut busy = ArrayVec::<LinkId, MAX_LINKS>::new();
        for remaining in (0..to_post.len()).rev() {
            let (id, link) = to_post.pop_front().expect("counted");
            let Some(stripe) = self.stripes.get(id) else {
                continue;
            };
            let outbound = self.links[link].outbound();
            if !outbound.is_up() {
                continue;
            }
            let follows = |index| {
                let (next, on) = to_post[index];
                on == link && self.stripes.get(next).is_some()
            };
            let more = outbound.may_batch() && (0..remaining.min(MAX_STRIPES)).any(follows);
            if busy.contains(&link) {
                to_post.push_back((id, link));
            } else if self.io.transfer(link, &stripe.transfer(id, more)) == Post::Busy {
                busy.push(link);
                to_post.push_back((id, link));
            } else {
                outbound.note_posted(more);
                self.stripes[id].posted = true;
            }
        }
        !busy.is_empty()
    }

    /// The fabric is done with a stripe's source.
    #[inline(always)]
    pub fn on_stripe_sent(&mut self, id: StripeId, result: Result<(), Fault>) {
        let stripe = &mut self.stripes[id];
        stripe.posted = false;
        let link = stripe.link;
        match stripe.send {
            None => drop(self.stripes.remove(id)),
            Some(_) if stripe.progress == Progress::Arrived => self.finish_stripe(id),
            Some(send) if result.is_ok() && self.config.delivery == Delivery::FollowUp => {
                self.follow_up(id, send)
            }
            Some(_) => {}
        }
        self.note_completion(link, result);
    }

    /// Tells the receiver of a stripe that had no immediate to do it.
    #[inline(never)]
    fn follow_up(&mut self, id: StripeId, send: SendId) {
        let stripe = &mut self.stripes[id];
        stripe.progress = Progress::Delivered;
        let (message, striping) = self.sends[send].striping();
        let (comm, route) = (
            &self.comms[stripe.comm],
            self.links[stripe.link].outbound().route,
        );
        let landed = Landed {
            comm: comm.remote,
            receive: striping.grant.receive,
            size: message.size,
            stripe: stripe.immediate,
            rail: self.peers[comm.peer].routes[route].remote.into(),
        };
        self.tell(comm.peer, landed, &[]);
    }

    #[inline(always)]
    pub(crate) fn on_arrived(&mut self, peer: PeerId, arrived: Arrived) {
        let Some(comm) = self.comms.addressed(peer, arrived.comm) else {
            return;
        };
        let name = Name::new(arrived.tag, arrived.index);
        let Some(&mut send_id) = comm.sends.get_mut(name) else {
            return;
        };
        let Stage::Striped(striping) = &mut self.sends[send_id].stage else {
            return;
        };
        let Some(id) = striping.attempt(arrived.stripe as usize) else {
            return;
        };
        let stripe = &mut self.stripes[id];
        if std::mem::replace(&mut stripe.progress, Progress::Arrived) == Progress::Arrived {
            return;
        }
        striping.missing -= 1;
        if let Some(span) = stripe.span {
            comm.trace.end(span, stripe.len);
        }
        let peer = &mut self.peers[peer];
        peer.watch.unblock();
        let outbound = self.links.get_mut(stripe.link).map(|link| link.outbound());
        if let Some(outbound) = outbound.filter(|link| link.is_up()) {
            outbound.relieve(stripe.len, self.ticks);
            let now = peer.rate_clock(&self.io, &mut self.clock);
            peer.routes[outbound.route].rate.arrived(stripe.len, now);
        }
        if !stripe.posted {
            self.sends
                .finish_part(&mut self.io, comm, send_id, stripe.part);
            self.stripes.remove(id);
        }
    }

    #[inline(never)]
    fn finish_stripe(&mut self, id: StripeId) {
        let Stripe { comm, part, .. } = self.stripes[id];
        let send = self.detach(id).expect("not an orphan");
        (self.sends).finish_part(&mut self.io, &mut self.comms[comm], send, part);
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
                    let (message, striping) = self.sends[send_id].striping();
                    let trace = &self.comms[comm].trace;
                    trace.abandon(span.unwrap_or_default());
                    trace.mark(Mark::Retry, message.traced(rail, len));
                    striping.parts[usize::from(part)].state = PartState::NeedsLink;
                    let peer = &mut self.peers[peer];
                    if !peer.unplaced.contains(&(send_id, message.size)) {
                        peer.unplaced.push_front((send_id, message.size));
                    }
                    peer.schedule(&mut self.unflushed);
                }
            }
        }
    }
}
