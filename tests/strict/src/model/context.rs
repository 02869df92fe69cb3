//! `FI_CONTEXT2`: an operation's context belongs to the provider until its completion is read.

use std::collections::BTreeSet;
use std::sync::Mutex;

use libfabric_sys::{FI_EINVAL, fi_context2};

use crate::Outcome;
use crate::rules::require;

type Words = [usize; size_of::<fi_context2>() / size_of::<usize>()];

/// Shared by all domains, so that one context posted on two rails is caught.
static IN_USE: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub struct Claim(usize);

impl Claim {
    pub fn new(context: usize) -> Outcome<Self> {
        require!(
            context != 0,
            Context,
            FI_EINVAL,
            "an operation has no context, so it would never complete"
        );
        let mut in_use = IN_USE.lock().unwrap();
        let size = size_of::<Words>();
        let clash = in_use
            .range(context.saturating_sub(size - 1)..context + size)
            .next()
            .copied();
        require!(
            clash.is_none(),
            Context,
            FI_EINVAL,
            "context {context:#x} overlaps that of an operation whose completion has not been read"
        );
        in_use.insert(context);
        let claim = Self(context);
        // SAFETY: under FI_CONTEXT2 the context points to an fi_context2 that is now ours.
        unsafe { (context as *mut Words).write_unaligned(claim.pattern()) };
        Ok(claim)
    }

    fn pattern(&self) -> Words {
        std::array::from_fn(|index| !self.0 ^ index)
    }

    pub fn check(&self) -> Outcome {
        // SAFETY: the fi_context2 is ours until the completion has been read.
        let found = unsafe { (self.0 as *const Words).read_unaligned() };
        require!(
            found == self.pattern(),
            Context,
            FI_EINVAL,
            "context {:#x} was changed before its completion was read",
            self.0
        );
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        IN_USE.lock().unwrap().remove(&self.0);
    }
}
