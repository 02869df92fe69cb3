//! The sender's side of a large message: its stripes, which `place` sends and `finish` sees to their end.

mod finish;
mod place;

use arrayvec::ArrayVec;
use ofi_tracing::Span;

use crate::arena::SendId;
use crate::grant::Granted;
use crate::send::{Message, Send, Stage};
use crate::wire::{Immediate, MAX_STRIPES};
use crate::{Buffer, CommId, LinkId, StripeId, Target};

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

impl Send {
    #[inline(always)]
    fn striping(&mut self) -> (&Message, &mut Striping) {
        match &mut self.stage {
            Stage::Striped(striping) => (&self.message, striping),
            _ => unreachable!("only a striped send has stripes"),
        }
    }
}
