//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;

use libfabric_sys::*;

use super::Id;
use super::context::Claim;
use super::dice::Dice;
use crate::rules::Rule;
use crate::{Errno, Outcome};

/// How many earlier completions a new one may overtake.
const OVERTAKE: usize = 3;

/// A bounded number of places, each held until its `Permit` is dropped.
pub struct Places {
    size: usize,
    holders: Arc<()>,
}

pub struct Permit {
    _holder: Arc<()>,
}

impl Places {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            holders: Arc::default(),
        }
    }

    pub fn take(&self) -> Outcome<Permit> {
        let free = Arc::strong_count(&self.holders) <= self.size;
        free.then(|| Permit {
            _holder: self.holders.clone(),
        })
        .ok_or(FI_EAGAIN)
    }
}

/// What an operation holds from its posting until its completion is read.
#[derive(Default)]
pub struct Ticket {
    pub endpoint: Id,
    pub queue: Id,
    pub context: usize,
    pub flags: u64,
    /// Only failure is reported.
    pub quiet: bool,
    pub claim: Option<Claim>,
    pub _permit: Option<Permit>,
}

#[derive(Default)]
pub struct Completion {
    pub ticket: Ticket,
    pub len: usize,
    pub immediate: Option<u64>,
    pub tag: u64,
    pub error: Option<Errno>,
    /// Bytes that did not fit the receive.
    pub overflow: usize,
}

impl Completion {
    pub fn of(ticket: Ticket, error: Option<Errno>) -> Self {
        Self {
            ticket,
            error,
            ..Self::default()
        }
    }

    fn into_entry(self) -> fi_cq_err_entry {
        if let Some(claim) = &self.ticket.claim {
            // The violation is reported; the operation itself did complete.
            let _ = claim.check();
        }
        fi_cq_err_entry {
            op_context: self.ticket.context as *mut _,
            flags: self.ticket.flags | self.immediate.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: self.len,
            data: self.immediate.unwrap_or(0),
            tag: self.tag,
            olen: self.overflow,
            err: self.error.unwrap_or(0),
            prov_errno: self.error.unwrap_or(0),
            ..Default::default()
        }
    }
}

pub struct Queue {
    pub entry_size: usize,
    /// None where the real provider spills into a list.
    capacity: Option<usize>,
    entries: VecDeque<Completion>,
}

impl Queue {
    pub fn new(entry_size: usize, capacity: Option<usize>) -> Self {
        Self {
            entry_size,
            capacity,
            entries: VecDeque::new(),
        }
    }

    pub fn push(&mut self, completion: Completion, dice: &mut Dice) {
        let len = self.entries.len();
        if self.capacity == Some(len) {
            Rule::Overrun.broken(
                FI_EOVERRUN,
                format_args!("a completion queue of {len} entries overran"),
            );
            return;
        }
        self.entries
            .insert(len - dice.below(len.min(OVERTAKE) + 1), completion);
    }

    /// The oldest completion if it succeeded; otherwise why there is none to read.
    pub fn pop(&mut self) -> Outcome<fi_cq_err_entry> {
        match self.entries.front() {
            Some(Completion { error: Some(_), .. }) => Err(FI_EAVAIL),
            _ => self
                .entries
                .pop_front()
                .map(Completion::into_entry)
                .ok_or(FI_EAGAIN),
        }
    }

    pub fn pop_error(&mut self) -> Outcome<fi_cq_err_entry> {
        self.entries
            .front()
            .and_then(|completion| completion.error)
            .ok_or(FI_EAGAIN)?;
        self.entries
            .pop_front()
            .map(Completion::into_entry)
            .ok_or(FI_EAGAIN)
    }

    /// Returns a closed endpoint's `FI_CONTEXT2` memory. Its other completions stay readable.
    pub fn release_contexts(&mut self, endpoint: Id) {
        self.entries
            .retain(|entry| entry.ticket.endpoint != endpoint || entry.ticket.claim.is_none());
    }
}
