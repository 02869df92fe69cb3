//! Turning a port's completions into events.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use ofi_fabric::{Completion, Failure, Read};
use ofi_protocol::Fault;

use super::{Event, Events, Port, Work, fault};

/// Completions taken by one read.
const BATCH: usize = 32;

impl Port {
    /// Reads the completion queue once. Returns whether it held anything.
    #[inline]
    pub fn poll(&mut self, events: &mut Events) -> bool {
        // A buffer that cannot be posted now is tried again next time.
        let _ = self.post_receives();
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        match self.queue.read(&mut room) {
            Ok(Read::Completions(completions)) => {
                completions
                    .iter()
                    .for_each(|completion| self.complete(completion, events));
                !completions.is_empty()
            }
            Ok(Read::Failure(failure)) => {
                self.on_failure(failure, events);
                true
            }
            Err(error) => {
                events.extend(
                    self.links
                        .iter()
                        .flatten()
                        .map(|link| Event::Down(link.id, fault(error))),
                );
                false
            }
        }
    }

    pub(super) fn drain(&mut self, events: &mut Events) {
        while self.poll(events) {}
    }

    #[inline]
    fn complete(&mut self, completion: &Completion, events: &mut Events) {
        let rail = self.rail.index;
        if let Some(immediate) = completion.immediate() {
            return events.push_back(Event::Landed {
                rail,
                immediate: immediate & self.rail.provider.limits.immediate_mask,
            });
        }
        // SAFETY: this queue's operations were all posted with contexts from this pool.
        let Some(work) = completion
            .context()
            .and_then(|context| unsafe { self.contexts.release(context) })
        else {
            return;
        };
        events.push_back(match work {
            Work::Receive { slot } => Event::Frame {
                rail,
                slot,
                len: completion
                    .received_len()
                    .min(self.rail.provider.limits.frame) as u32,
            },
            Work::Frame { frame, receipt, .. } => Event::FrameSent {
                frame,
                receipt: Some(receipt),
            },
            Work::Stripe { id, .. } => Event::StripeSent(id),
            Work::Expect { immediate, .. } => Event::Landed {
                rail,
                immediate: immediate.into(),
            },
            Work::Flush { flush } => Event::Flushed { flush, rail },
        });
    }

    #[cold]
    fn on_failure(&mut self, failure: Failure, events: &mut Events) {
        // SAFETY: as in `complete`.
        let release = |context| unsafe { self.contexts.release(context) };
        if let Some(work) = failure.context.and_then(release) {
            let detail = if self.listener.is_some() || failure.detail.is_empty() {
                String::new()
            } else {
                format!(" ({})", failure.detail)
            };
            self.fail(
                work,
                fault(format_args!("{}{detail}", failure.error)),
                events,
            );
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, work: Work, fault: Box<Fault>, events: &mut Events) {
        match work {
            Work::Receive { slot } => self.recycle(slot),
            Work::Frame { link, frame, .. } => {
                events.push_back(Event::FrameSent {
                    frame,
                    receipt: None,
                });
                // A connection reports its own end, once all that it still holds has been read.
                if self.listener.is_none() {
                    events.push_back(Event::Down(link, fault));
                }
            }
            Work::Stripe { id, .. } => events.push_back(Event::StripeFailed(id, fault)),
            Work::Expect { link, .. } => events.push_back(Event::Down(link, fault)),
            Work::Flush { flush } => events.push_back(Event::FlushFailed {
                flush,
                rail: self.rail.index,
                fault,
            }),
        }
    }

    /// The descriptors to sleep on, or `None` if there is work to do first.
    pub fn prepare_to_sleep(&self) -> Option<[RawFd; 2]> {
        let connections = self.listener.as_ref()?.events();
        (self.queue.may_wait() && connections.may_wait())
            .then(|| Some([self.queue.wait_fd().ok()?, connections.wait_fd().ok()?]))?
    }
}
