//! Frames that leave, and when: at once, at the next poll, or once there is more to say.
//!
//! On tcp each frame is a system call at both ends, so records share one wherever that delays nobody.

use std::ops::DerefMut;

use zerocopy::IntoBytes;

use crate::peer::Peer;
use crate::route::Owed;
use crate::wire::{Greeting, Header};
use crate::{Delivery, Io, LinkId, Node, PeerId, Post, Receipt};

/// Polls for which a grant waits for others. NCCL posts one receive on each comm between polls.
const FOR_A_BURST: u8 = 6;
/// Polls for which an acknowledgement waits while stripes may be landing on other links, and how
/// many messages' acknowledgements are company enough.
const BRIEFLY: u8 = 64;
const COMPANY: usize = 8;
/// The same for a sender with so many messages under way that it can spare a few.
const PATIENTLY: u8 = 250;
const SPARED: usize = 4;

/// When a peer's records are next flushed.
#[derive(Default)]
pub(crate) struct Turn {
    /// It is in `Node::unflushed`.
    pub scheduled: bool,
    /// Calls of `flush_due` that still pass it over, if the caller has reason to call again.
    waits: u8,
    /// Messages whose acknowledgements wait.
    held: usize,
    /// The round in which a frame last went out.
    sent_in_round: u32,
}

impl Turn {
    /// Whether records wait that nothing holds back.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.scheduled && self.waits == 0
    }
}

impl<F: DerefMut<Target = [u8]>> Peer<F> {
    #[inline(always)]
    pub fn schedule(&mut self, unflushed: &mut Vec<PeerId>) {
        self.schedule_within(0, unflushed);
    }

    /// The records leave with the next frame, or after `waits` calls of `flush_due` at the latest.
    #[inline(always)]
    pub fn schedule_within(&mut self, waits: u8, unflushed: &mut Vec<PeerId>) {
        if std::mem::replace(&mut self.turn.scheduled, true) {
            self.turn.waits = self.turn.waits.min(waits);
        } else {
            self.turn.waits = waits;
            unflushed.push(self.id);
        }
    }

    /// Schedules a stripe's acknowledgement. `posted` is how many other receives its comm has,
    /// without which the sender would soon stand idle.
    #[inline(always)]
    pub fn hold_arrival(&mut self, is_patient: bool, posted: usize, unflushed: &mut Vec<PeerId>) {
        let waits = if is_patient && self.turn.held + 1 < posted {
            PATIENTLY
        } else {
            self.usual_wait()
        };
        self.schedule_within(waits, unflushed);
    }

    /// Counts a message whose stripes have all landed. After the `last` there is no more company.
    #[inline(always)]
    pub fn note_whole(&mut self, last: bool) {
        self.turn.held += 1;
        if last || self.turn.held >= COMPANY {
            // The acknowledgement can still share a frame with the grant that usually comes next.
            self.turn.waits = self.turn.waits.min(1);
        } else if self.turn.held >= SPARED {
            self.turn.waits = self.turn.waits.min(self.usual_wait());
        }
    }

    #[inline(always)]
    fn usual_wait(&self) -> u8 {
        if self.has_parallel_inbound {
            BRIEFLY
        } else {
            1
        }
    }

    /// Schedules a grant that its sender cannot need yet. It goes early rather than wait for
    /// stripes that are landing, but not for the sake of a sender with messages to spare.
    #[inline(always)]
    pub fn hold_grant(&mut self, unflushed: &mut Vec<PeerId>) {
        if self.turn.waits <= BRIEFLY {
            self.schedule_within(FOR_A_BURST, unflushed);
        }
    }

    #[inline(always)]
    pub fn acknowledge_if_due(&mut self, unflushed: &mut Vec<PeerId>) {
        if self.must_acknowledge() {
            self.schedule(unflushed);
        }
    }

    /// Whether a frame has gone out since the last poll. Then the caller is in a burst, whose
    /// records can share a frame when it next polls.
    #[inline]
    pub fn is_bursting(&self, round: u32) -> bool {
        self.turn.sent_in_round == round
    }

    #[inline]
    fn is_backlogged(&self) -> bool {
        let queued = self.to_copy.len() | self.unplaced.len() | self.to_expect.len();
        self.routes_owe || queued != 0
    }

    #[inline]
    fn primary_link(&self) -> Option<(LinkId, u8)> {
        let route = &self.routes[self.primary?];
        Some((route.link?, route.local))
    }

    #[inline]
    pub fn must_acknowledge(&self) -> bool {
        self.inbox.must_acknowledge() || self.credit.must_report()
    }

    #[inline]
    fn note_acknowledged(&mut self) {
        self.inbox.note_acknowledged();
        self.credit.note_reported();
    }
}

impl<I: Io> Node<I> {
    /// Posts all that waits.
    pub fn flush(&mut self) {
        self.flush_scheduled(true);
        self.round = self.round.wrapping_add(1);
    }

    /// Call it before each poll, and after its events. While a request is unfinished the caller
    /// will poll again, so some records can wait.
    #[inline(always)]
    pub fn flush_due(&mut self) {
        if !self.unflushed.is_empty() {
            let was_idle = self.is_idle();
            self.flush_scheduled(was_idle);
            if !was_idle && self.is_idle() {
                self.flush_scheduled(true);
            }
        }
        self.round = self.round.wrapping_add(1);
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.receives.is_empty() && self.sends.is_empty()
    }

    fn flush_scheduled(&mut self, all: bool) {
        let mut next = 0;
        while let Some(&id) = self.unflushed.get(next) {
            let stays = match self.peers.get_mut(id) {
                Some(peer) if peer.turn.waits > 0 && !all => {
                    peer.turn.waits -= 1;
                    true
                }
                Some(_) => {
                    let stays = self.flush_peer(id);
                    self.peers[id].turn.scheduled = stays;
                    stays
                }
                None => false,
            };
            if stays {
                next += 1;
            } else {
                self.unflushed.swap_remove(next);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn flush_unless_bursting(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if peer.is_bursting(self.round) {
            peer.schedule(&mut self.unflushed);
        } else {
            self.flush_now(id);
        }
    }

    #[inline(always)]
    pub(crate) fn flush_now(&mut self, id: PeerId) {
        if self.flush_peer(id) {
            self.peers[id].schedule(&mut self.unflushed);
        }
    }

    /// Returns whether the fabric left some of the work undone.
    #[inline(never)]
    fn flush_peer(&mut self, id: PeerId) -> bool {
        let (mut peer, mut refused) = (&mut self.peers[id], false);
        if peer.is_backlogged() {
            self.work_off_backlog(id);
            peer = &mut self.peers[id];
            refused = peer.routes_owe || !peer.to_expect.is_empty();
        }
        // Data goes first, unless the frames announce it.
        let is_announced = self.config.delivery == Delivery::Tagged;
        if !peer.to_post.is_empty() && !is_announced {
            refused |= self.post_stripes(id);
            peer = &mut self.peers[id];
        }
        (peer.turn.waits, peer.turn.held) = (0, 0);
        if let Some((link, rail)) = peer.primary_link() {
            let header = peer.header(rail);
            if peer.outbox.transmit(&mut self.io, link, id, header)
                || (peer.must_acknowledge()
                    && send_alone(&mut self.io, link, peer.header(rail).as_bytes()))
            {
                peer.note_acknowledged();
                peer.turn.sent_in_round = self.round;
                peer.finish_departed(&mut self.io, &self.comms);
            } else {
                refused |= peer.must_acknowledge();
            }
            refused |= peer.outbox.can_transmit();
        }
        refused | (is_announced && self.post_stripes(id))
    }

    #[inline(never)]
    fn work_off_backlog(&mut self, id: PeerId) {
        self.pay_routes(id);
        self.copy_waiting(id);
        self.place_waiting(id);
        self.expect_waiting(id);
    }

    #[inline(always)]
    pub fn on_frame_sent(&mut self, receipt: Receipt) {
        if let Some(peer) = self.peers.get_mut(receipt.peer) {
            peer.outbox.note_departure(receipt.sequence);
            peer.finish_departed(&mut self.io, &self.comms);
        }
    }

    /// Sends the greetings, probes and echoes that routes owe.
    fn pay_routes(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if !std::mem::take(&mut peer.routes_owe) {
            return;
        }
        for index in 0..peer.routes.len() {
            let route = &mut peer.routes[index];
            let (Some(link), rail) = (route.link, route.local) else {
                continue;
            };
            let owed = std::mem::take(&mut route.owed);
            let address = &self.config.addresses[usize::from(rail)];
            let mut greet = |kind| {
                send_alone(
                    &mut self.io,
                    link,
                    &peer.greeting(kind, self.token, rail).encode(address),
                )
            };
            let call = owed.call && !greet(Greeting::CALL);
            let reply = owed.reply && !greet(Greeting::REPLY);
            let mut flag = |flags, stamp| {
                send_alone(
                    &mut self.io,
                    link,
                    Header {
                        flags,
                        stamp,
                        ..peer.header(rail)
                    }
                    .as_bytes(),
                )
            };
            let probe = owed.probe && !flag(Header::PROBE, self.ticks);
            let echo = owed.echo.filter(|&stamp| !flag(Header::ECHO, stamp));
            let unpaid = Owed {
                call,
                reply,
                probe,
                echo,
            };
            peer.routes_owe |= unpaid != Owed::default();
            peer.routes[index].owed = unpaid;
        }
    }

    /// Sends a header with no records on the primary route, if it can.
    pub(crate) fn send_header(&mut self, id: PeerId, flags: u8) {
        let peer = &mut self.peers[id];
        if let Some((link, rail)) = peer.primary_link()
            && send_alone(
                &mut self.io,
                link,
                Header {
                    flags,
                    ..peer.header(rail)
                }
                .as_bytes(),
            )
        {
            peer.note_acknowledged();
        }
    }
}

/// Sends a frame that is never resent.
#[inline(never)]
fn send_alone(io: &mut impl Io, link: LinkId, bytes: &[u8]) -> bool {
    let mut frame = io.new_frame();
    frame[..bytes.len()].copy_from_slice(bytes);
    let post = io.send_frame(link, &frame, bytes.len(), Receipt::default());
    io.recycle(frame);
    post != Post::Busy
}
