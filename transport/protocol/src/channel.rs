//! One reliable, ordered stream of records to a peer, over links that may reorder or fail.
//!
//! The sender keeps each frame until it is acknowledged; the receiver drops duplicates and holds
//! frames that arrive out of turn.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::wire::{Fields, Header};
use crate::{FIRST_COUNT, Io, LinkId, PeerId, Post, Receipt, precedes};

/// Frames sent and not yet acknowledged.
const WINDOW: usize = 64;
/// Message bytes join the stream only while it holds fewer bytes than this.
const WINDOW_BYTES: usize = 2 << 20;
/// What a frame may hold until the peer has stated its own capacity.
pub(crate) const MIN_CAPACITY: usize = 1024;

struct Outgoing<F> {
    frame: F,
    len: usize,
    /// Has been sent, so takes no more records.
    sealed: bool,
    /// The fabric may be reading this buffer.
    lent: bool,
    departed: bool,
}

pub(crate) struct Outbox<F> {
    frames: VecDeque<Outgoing<F>>,
    /// The sequence number of `frames[0]`.
    first: u32,
    /// How many of `frames`, from the front, are posted and have left this process.
    posted: usize,
    departed: usize,
    bytes: usize,
    pub capacity: usize,
}

impl<F: std::ops::DerefMut<Target = [u8]>> Outbox<F> {
    pub fn new() -> Self {
        Self {
            frames: VecDeque::new(),
            first: FIRST_COUNT,
            posted: 0,
            departed: 0,
            bytes: 0,
            capacity: MIN_CAPACITY,
        }
    }

    /// Appends a record, and returns the room for its payload.
    #[inline]
    pub fn push<R: Fields>(
        &mut self,
        io: &mut impl Io<Frame = F>,
        record: R,
        payload: usize,
    ) -> &mut [u8] {
        let len = R::SIZE + payload;
        if !self
            .frames
            .back()
            .is_some_and(|last| !last.sealed && last.len + len <= self.capacity)
        {
            let frame = io.new_frame();
            self.frames.push_back(Outgoing {
                frame,
                len: Header::SIZE,
                sealed: false,
                lent: false,
                departed: false,
            });
            self.bytes += Header::SIZE;
        }
        let last = self.frames.back_mut().expect("a frame is open");
        let start = last.len;
        last.len += len;
        self.bytes += len;
        record.encode(&mut last.frame[start..start + len])
    }

    pub fn has_room(&self) -> bool {
        self.frames.len() < WINDOW && self.bytes < WINDOW_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn oldest(&self) -> u32 {
        self.first
    }

    /// The frame that took the latest record.
    pub fn newest(&self) -> u32 {
        self.first
            .wrapping_add(self.frames.len() as u32)
            .wrapping_sub(1)
    }

    pub fn has_departed(&self, sequence: u32) -> bool {
        precedes(sequence, self.first.wrapping_add(self.departed as u32))
    }

    pub fn can_transmit(&self) -> bool {
        self.posted < self.frames.len().min(WINDOW)
    }

    /// Posts frames until the window or the link is full.
    #[inline]
    pub fn transmit(
        &mut self,
        io: &mut impl Io<Frame = F>,
        link: LinkId,
        peer: PeerId,
        mut header: Header,
    ) -> bool {
        let before = self.posted;
        while self.can_transmit() {
            let next = &mut self.frames[self.posted];
            if next.lent {
                next.move_to_fresh_buffer(io);
            }
            header.sequence = self.first.wrapping_add(self.posted as u32);
            next.frame[..Header::SIZE].copy_from_slice(header.as_bytes());
            let post = io.send_frame(
                link,
                &next.frame,
                next.len,
                Receipt {
                    peer,
                    sequence: header.sequence,
                },
            );
            if post == Post::Busy {
                break;
            }
            (next.sealed, next.lent) = (true, true);
            self.posted += 1;
            if post == Post::Done {
                self.note_departure(header.sequence);
            }
        }
        self.posted > before
    }

    #[inline]
    pub fn note_departure(&mut self, sequence: u32) {
        if let Some(frame) = self
            .frames
            .get_mut(sequence.wrapping_sub(self.first) as usize)
        {
            frame.departed = true;
        }
        while self
            .frames
            .get(self.departed)
            .is_some_and(|frame| frame.departed)
        {
            self.departed += 1;
        }
    }

    /// Frees the frames before `next`. Stale and impossible numbers change nothing.
    #[inline]
    pub fn acknowledge(&mut self, io: &mut impl Io<Frame = F>, next: u32) -> bool {
        let count = next.wrapping_sub(self.first) as usize;
        if !self
            .frames
            .get(count.wrapping_sub(1))
            .is_some_and(|frame| frame.sealed)
        {
            return false;
        }
        for _ in 0..count {
            let done = self.frames.pop_front().expect("counted above");
            self.bytes -= done.len;
            io.recycle(done.frame);
        }
        self.first = next;
        self.posted = self.posted.saturating_sub(count);
        self.departed = self.departed.saturating_sub(count);
        self.note_departure(next.wrapping_sub(1));
        true
    }

    /// Sends every unacknowledged frame again.
    pub fn rewind(&mut self) {
        self.posted = 0;
    }

    pub fn discard(self, io: &mut impl Io<Frame = F>) {
        self.frames
            .into_iter()
            .for_each(|outgoing| io.recycle(outgoing.frame));
    }
}

impl<F: std::ops::DerefMut<Target = [u8]>> Outgoing<F> {
    /// A resent frame gets a new header, which the earlier attempt must not see half written.
    #[cold]
    fn move_to_fresh_buffer(&mut self, io: &mut impl Io<Frame = F>) {
        let mut fresh = io.new_frame();
        fresh[..self.len].copy_from_slice(&self.frame[..self.len]);
        io.recycle(std::mem::replace(&mut self.frame, fresh));
        self.lent = false;
    }
}

pub(crate) struct Inbox {
    expected: u32,
    out_of_turn: Vec<(u32, Vec<u8>)>,
    spare: Vec<Vec<u8>>,
    /// Taken since the last acknowledgement.
    frames: usize,
    bytes: usize,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            expected: FIRST_COUNT,
            out_of_turn: Vec::new(),
            spare: Vec::new(),
            frames: 0,
            bytes: 0,
        }
    }

    /// Whether these records are next. If they are early, a copy is kept for `take_next`.
    #[inline]
    pub fn admit(&mut self, sequence: u32, records: &[u8]) -> bool {
        let ahead = sequence.wrapping_sub(self.expected) as usize;
        if ahead == 0 {
            self.advance(records.len());
        } else if ahead >= WINDOW {
            // A duplicate: the sender has missed an acknowledgement.
            self.frames = WINDOW;
        } else if self.out_of_turn.iter().all(|(held, _)| *held != sequence) {
            let mut copy = self.spare.pop().unwrap_or_default();
            records.clone_into(&mut copy);
            self.out_of_turn.push((sequence, copy));
        }
        ahead == 0
    }

    #[inline]
    pub fn take_next(&mut self) -> Option<Vec<u8>> {
        let position = self
            .out_of_turn
            .iter()
            .position(|(held, _)| *held == self.expected)?;
        let (_, records) = self.out_of_turn.swap_remove(position);
        self.advance(records.len());
        Some(records)
    }

    pub fn give_back(&mut self, records: Vec<u8>) {
        self.spare.push(records);
    }

    fn advance(&mut self, bytes: usize) {
        self.expected = self.expected.wrapping_add(1);
        self.frames += 1;
        self.bytes += bytes;
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.frames > 0
    }

    /// Whether the sender would soon run out of window.
    pub fn must_acknowledge(&self) -> bool {
        self.frames >= WINDOW / 4 || self.bytes >= WINDOW_BYTES / 4
    }

    pub fn note_acknowledged(&mut self) {
        (self.frames, self.bytes) = (0, 0);
    }
}

/// Bounds the bytes of eager messages that wait at a peer for their receives.
pub(crate) struct Credit {
    spent: u32,
    regained: u32,
    received: u32,
    consumed: u32,
    reported: u32,
}

impl Credit {
    const BUDGET: u32 = 4 << 20;
    /// Charged for each message, so that empty ones are bounded too.
    const OVERHEAD: u32 = 256;

    pub fn new() -> Self {
        let start = u32::MAX - Self::BUDGET / 64;
        Self {
            spent: start,
            regained: start,
            received: start,
            consumed: start,
            reported: start,
        }
    }

    pub fn spend(&mut self, size: u32) -> bool {
        Self::charge(&mut self.spent, self.regained, size)
    }

    /// Takes back what was spent on a message that never left.
    pub fn refund(&mut self, size: u32) {
        self.spent = self.spent.wrapping_sub(size + Self::OVERHEAD);
    }

    pub fn regain(&mut self, total: u32) {
        if precedes(self.regained, total) {
            self.regained = total;
        }
    }

    /// False if the peer has overspent.
    pub fn receive(&mut self, size: u32) -> bool {
        Self::charge(&mut self.received, self.consumed, size)
    }

    pub fn consume(&mut self, size: u32) {
        self.consumed = self.consumed.wrapping_add(size + Self::OVERHEAD);
    }

    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    pub fn must_report(&self) -> bool {
        self.consumed.wrapping_sub(self.reported) >= Self::BUDGET / 4
    }

    pub fn note_reported(&mut self) {
        self.reported = self.consumed;
    }

    fn charge(used: &mut u32, freed: u32, size: u32) -> bool {
        let after = used.wrapping_add(size + Self::OVERHEAD);
        let affordable = after.wrapping_sub(freed) <= Self::BUDGET;
        if affordable {
            *used = after;
        }
        affordable
    }
}
