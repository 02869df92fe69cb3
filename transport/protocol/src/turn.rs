//! When a peer's records leave: at once, at the next poll, or once there is more to say.
//!
//! On tcp each frame is a system call at both ends, so records share one wherever that delays nobody.

use crate::PeerId;
use crate::peer::Peer;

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
    pub sent_in_round: u32,
}

impl Turn {
    /// Counts a poll against records that can still wait. False if they cannot.
    #[inline]
    pub fn pass_over(&mut self) -> bool {
        let can_wait = self.waits > 0;
        self.waits -= u8::from(can_wait);
        can_wait
    }

    #[inline]
    pub fn note_flushed(&mut self) {
        (self.waits, self.held) = (0, 0);
    }

    /// Whether records wait that nothing holds back.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.scheduled && self.waits == 0
    }
}

impl<F> Peer<F> {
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

    /// Whether a frame has gone out since the last poll. Then the caller is in a burst, whose
    /// records can share a frame when it next polls.
    #[inline]
    pub fn is_bursting(&self, round: u32) -> bool {
        self.turn.sent_in_round == round
    }
}
