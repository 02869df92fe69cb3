//! Posting and cancelling receives.

use libfabric_sys::*;

use super::domain::Resources;
use super::endpoint::Endpoint;
use super::matching::Receive;
use super::request::Request;
use crate::Outcome;
use crate::memory::Buffer;
use crate::personality::Family;
use crate::record::record;

impl Endpoint {
    pub(super) fn post_receive(
        &mut self,
        request: &Request,
        flags: u64,
        buffer: Buffer,
        resources: &mut Resources,
    ) -> Outcome {
        let directed = self.terms.caps & FI_DIRECTED_RECV != 0 && request.peer != FI_ADDR_UNSPEC;
        let vector = resources.vector(self.vector.expect("bound before fi_enable"));
        let source = directed.then(|| vector.resolve(request.peer)).transpose()?;
        let ticket = self.ticket(&self.rx, request, flags, &resources.profile)?;
        self.target.matcher.hold(Receive {
            ticket,
            buffer,
            source,
            tag: request.tag,
            ignore: request.ignore,
        });
        Ok(())
    }

    pub(super) fn release_receives(&mut self, resources: &mut Resources) {
        self.rx.holding = None;
        self.target.matcher.release(resources);
    }

    /// Only a receive that no message has matched can be cancelled.
    pub fn cancel(&mut self, context: usize, resources: &mut Resources) -> Outcome {
        let outcome = match resources.profile.personality.family {
            Family::EfaDirect => Err(FI_ENOSYS),
            _ => self.target.matcher.cancel(context, resources),
        };
        record!(
            "cancel",
            "nic={} errno={}",
            resources.profile.nic,
            outcome.err().unwrap_or(0)
        );
        outcome
    }
}
