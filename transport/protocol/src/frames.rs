//! Frames in and out: dispatching the records that arrive, and flushing those that wait.

use zerocopy::IntoBytes;

use crate::error::Violation;
use crate::peer::Peer;
use crate::route::Owed;
use crate::wire::{Frame, Greeting, Header, Record};
use crate::{Error, Io, LinkId, Node, PeerId, Post, Receipt, precedes};

impl<I: Io> Node<I> {
    /// Bytes from anyone have arrived on `rail`.
    pub fn on_frame(&mut self, rail: u8, bytes: &[u8]) {
        match Frame::decode(bytes) {
            Some(Frame::Records(header, records)) => self.on_records(rail, &header, records),
            Some(Frame::Greeting(greeting, address)) => self.on_greeting(rail, &greeting, &address),
            None => {}
        }
    }

    #[inline]
    fn on_records(&mut self, rail: u8, header: &Header, records: &[u8]) {
        let id = header.peer;
        let Some(peer) = self
            .peers
            .get_mut(id)
            .filter(|peer| peer.secret == header.secret)
        else {
            return;
        };
        if !records.is_empty() {
            peer.watch.hear(rail, self.ticks);
        }
        peer.credit.regain(header.credit);
        if peer.outbox.acknowledge(&mut self.io, header.acknowledged) {
            peer.last_vital = peer
                .last_vital
                .filter(|&vital| !precedes(vital, header.acknowledged));
            peer.lingering_since = None;
            if !peer.to_copy.is_empty() || peer.outbox.can_transmit() {
                peer.schedule(&mut self.unflushed);
            }
            self.finish_departed(id);
        }
        if !records.is_empty()
            && let Err(Violation(what)) = self.deliver(id, header.sequence, records)
        {
            return self.drop_peer(
                id,
                Error::Protocol {
                    peer: self.peers[id].name.clone(),
                    what,
                },
            );
        }
        if header.flags != 0 {
            self.on_flags(id, rail, header);
        }
    }

    #[inline]
    fn deliver(&mut self, id: PeerId, sequence: u32, records: &[u8]) -> Result<(), Violation> {
        if self.peers[id].inbox.admit(sequence, records) {
            self.dispatch(id, records)?;
        }
        loop {
            let peer = &mut self.peers[id];
            let Some(held) = peer.inbox.take_next() else {
                if peer.must_acknowledge() {
                    peer.schedule(&mut self.unflushed);
                }
                return Ok(());
            };
            self.dispatch(id, &held)?;
            self.peers[id].inbox.give_back(held);
        }
    }

    fn dispatch(&mut self, id: PeerId, mut records: &[u8]) -> Result<(), Violation> {
        while !records.is_empty() {
            let (record, payload) =
                Record::decode(&mut records).ok_or(Violation("a malformed record"))?;
            match record {
                Record::Hello(hello) => self.on_hello(id, hello, payload)?,
                Record::Connect(connect) => self.on_connect(id, connect),
                Record::Accept(accept) => self.on_accept(id, accept),
                Record::Close(close) => self.on_close(id, close),
                Record::Eager(eager) => self.on_eager(id, eager, payload)?,
                Record::Ask(ask) => self.on_ask(id, ask)?,
                Record::Grant(grant) => self.on_grant(id, grant, payload)?,
                Record::Piece(piece) => self.on_piece(id, piece, payload)?,
                Record::Size(size) => self.on_size(id, size)?,
                Record::Landed(landed) => self.on_landed_record(id, landed)?,
                Record::Tagged(tagged) => self.on_tagged(id, tagged)?,
                Record::Arrived(arrived) => self.on_arrived(id, arrived),
                Record::Open(open) => self.on_open(id, open, payload)?,
                Record::Offer(offer) => self.on_offer(id, offer, payload)?,
                Record::Fence(fence) => self.on_fence(id, fence),
                Record::Fenced(fenced) => self.on_fenced(id, fenced),
            }
        }
        Ok(())
    }

    #[cold]
    fn on_flags(&mut self, id: PeerId, rail: u8, header: &Header) {
        let peer = &mut self.peers[id];
        if header.flags & Header::FAREWELL != 0 {
            let error = Error::Closed {
                peer: peer.name.clone(),
            };
            return self.drop_peer(id, error);
        }
        let Some(index) = peer.find_route(rail, header.from_rail as u8) else {
            return;
        };
        if header.flags & Header::PROBE != 0 {
            peer.routes[index].owed.echo = Some(header.stamp);
            peer.routes_owe = true;
            peer.schedule(&mut self.unflushed);
        } else if header.flags & Header::ECHO != 0 {
            self.on_echo(id, index, header.stamp);
        }
    }

    #[inline]
    pub fn on_frame_sent(&mut self, receipt: Receipt) {
        if let Some(peer) = self.peers.get_mut(receipt.peer) {
            peer.outbox.note_departure(receipt.sequence);
            self.finish_departed(receipt.peer);
        }
    }

    /// Posts all that waits. Call it whenever the caller polls.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(id) = self.unhurried.pop() {
            if let Some(peer) = self
                .peers
                .get_mut(id)
                .filter(|peer| peer.outbox.can_transmit())
            {
                peer.schedule(&mut self.unflushed);
            }
        }
        self.flush_scheduled();
    }

    /// Like `flush`, after a batch of events. While a receive is unfinished the caller will poll
    /// again, and some records can wait for that.
    #[inline]
    pub fn flush_urgent(&mut self) {
        if self.receives.is_empty() {
            self.flush()
        } else {
            self.flush_scheduled()
        }
    }

    #[inline]
    fn flush_scheduled(&mut self) {
        let mut next = 0;
        while let Some(&id) = self.unflushed.get(next) {
            if self.peers.get(id).is_some() && self.flush_peer(id) {
                next += 1;
            } else {
                self.unflushed.swap_remove(next);
                if let Some(peer) = self.peers.get_mut(id) {
                    peer.scheduled = false;
                }
            }
        }
        self.round = self.round.wrapping_add(1);
    }

    /// Flushes at once if nothing has gone to the peer since the last poll. Otherwise the caller
    /// is in a burst, whose records can share a frame when it next polls.
    #[inline]
    pub(crate) fn flush_unless_bursting(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if peer.sent_in_round == self.round {
            peer.schedule(&mut self.unflushed);
        } else {
            self.flush_now(id);
        }
    }

    #[inline]
    pub(crate) fn flush_now(&mut self, id: PeerId) {
        if self.flush_peer(id) {
            self.peers[id].schedule(&mut self.unflushed);
        }
    }

    /// Returns whether the fabric left some of the work undone.
    fn flush_peer(&mut self, id: PeerId) -> bool {
        let mut peer = &mut self.peers[id];
        if peer.routes_owe
            || !peer.to_copy.is_empty()
            || !peer.unplaced.is_empty()
            || !peer.to_expect.is_empty()
        {
            self.pay_routes(id);
            self.copy_waiting(id);
            self.place_waiting(id);
            self.expect_waiting(id);
            peer = &mut self.peers[id];
        }
        let mut refused = peer.routes_owe || !peer.to_expect.is_empty();
        if let Some((link, rail)) = peer.primary_link() {
            let header = peer.header(rail);
            if peer.outbox.transmit(&mut self.io, link, id, header)
                || (peer.must_acknowledge() && send_alone(&mut self.io, link, header.as_bytes()))
            {
                peer.note_acknowledged();
                peer.sent_in_round = self.round;
            }
            refused |= peer.outbox.can_transmit() || peer.must_acknowledge();
        }
        let (departing, posting) = (!peer.departing.is_empty(), !peer.to_post.is_empty());
        if departing {
            self.finish_departed(id);
        }
        refused | (posting && self.post_stripes(id))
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

impl<F> Peer<F> {
    #[inline]
    fn primary_link(&self) -> Option<(LinkId, u8)> {
        let route = &self.routes[self.primary?];
        Some((route.link?, route.local))
    }

    pub(crate) fn must_acknowledge(&self) -> bool {
        self.inbox.must_acknowledge() || self.credit.must_report()
    }

    fn note_acknowledged(&mut self) {
        self.inbox.note_acknowledged();
        self.credit.note_reported();
    }
}

/// Sends a frame that is never resent.
fn send_alone(io: &mut impl Io, link: LinkId, bytes: &[u8]) -> bool {
    let mut frame = io.new_frame();
    frame[..bytes.len()].copy_from_slice(bytes);
    let post = io.send_frame(link, &frame, bytes.len(), Receipt::default());
    io.recycle(frame);
    post != Post::Busy
}
