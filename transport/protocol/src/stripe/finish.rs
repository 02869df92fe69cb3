//! What becomes of a stripe once it is posted: it arrives, is orphaned, or is sent again.

use ofi_tracing::Mark;

use super::{PartState, Progress, Stripe, Striping};
use crate::arena::{Arena, SendId};
use crate::comm::Comm;
use crate::name::Name;
use crate::send::{Send, Stage};
use crate::wire::{Arrived, Landed};
use crate::{Delivery, Fault, Io, LinkId, Node, PeerId, StripeId};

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

impl<I: Io> Node<I> {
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
