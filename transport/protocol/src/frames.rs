//! Frames that arrive, and dispatching their records.

use crate::error::Violation;
use crate::wire::{Frame, Header, Record};
use crate::{Error, Io, Node, PeerId, precedes};

impl<I: Io> Node<I> {
    /// Bytes from anyone have arrived on `rail`.
    #[inline(always)]
    pub fn on_frame(&mut self, rail: u8, bytes: &[u8]) {
        match Frame::decode(bytes) {
            Some(Frame::Records(header, records)) => self.on_records(rail, &header, records),
            Some(Frame::Greeting(greeting, address)) => self.on_greeting(rail, &greeting, &address),
            None => {}
        }
    }

    #[inline(always)]
    fn on_records(&mut self, rail: u8, header: &Header, records: &[u8]) {
        let id = header.peer;
        let Some(peer) = (self.peers.get_mut(id)).filter(|peer| peer.secret == header.secret)
        else {
            return;
        };
        self.clock = None;
        peer.credit.regain(header.credit);
        if peer.outbox.acknowledge(&mut self.io, header.acknowledged) {
            (peer.last_vital).take_if(|&mut vital| precedes(vital, header.acknowledged));
            peer.lingering_since = None;
            if !peer.to_copy.is_empty() || (!peer.turn.scheduled && peer.outbox.can_transmit()) {
                peer.schedule(&mut self.unflushed);
            }
            peer.finish_departed(&mut self.io, &self.comms);
        }
        if !records.is_empty() {
            peer.watch.hear(rail, self.ticks);
            let is_next = peer.inbox.admit(header.sequence, records);
            let holds_more = peer.inbox.holds_any();
            peer.acknowledge_if_due(&mut self.unflushed);
            if is_next && let Err(violation) = self.deliver(id, records, holds_more) {
                return self.on_violation(id, violation);
            }
        }
        if header.flags != 0 {
            self.on_flags(id, rail, header);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, id: PeerId, records: &[u8], holds_more: bool) -> Result<(), Violation> {
        self.dispatch(id, records)?;
        if holds_more {
            self.deliver_held(id)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn deliver_held(&mut self, id: PeerId) -> Result<(), Violation> {
        while let Some(held) = self.peers[id].inbox.take_next() {
            self.dispatch(id, &held)?;
            self.peers[id].inbox.give_back(held);
        }
        self.peers[id].acknowledge_if_due(&mut self.unflushed);
        Ok(())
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
                Record::Demand(demand) => self.on_demand(id, demand),
                Record::Piece(piece) => self.on_piece(id, piece, payload)?,
                Record::Size(size) => self.on_size(id, size)?,
                Record::Landed(landed) => self.on_landed_record(id, landed)?,
                Record::Tagged(tagged) => self.on_tagged(id, tagged)?,
                Record::Arrived(arrived) => drop(self.on_arrived(id, arrived)),
                Record::Open(open) => self.on_open(id, open, payload)?,
                Record::Offer(offer) => self.on_offer(id, offer, payload)?,
                Record::Fence(fence) => self.on_fence(id, fence),
                Record::Fenced(fenced) => self.on_fenced(id, fenced),
            }
        }
        Ok(())
    }

    #[cold]
    fn on_violation(&mut self, id: PeerId, Violation(what): Violation) {
        let peer = self.peers[id].name.clone();
        self.drop_peer(id, Error::Protocol { peer, what });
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
}
