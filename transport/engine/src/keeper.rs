//! The keeper: one slow thread that polls the nodes which nobody else is polling.
//!
//! NCCL stops calling when it has nothing to do, yet peers still need their probes answered and
//! their handshakes finished.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::node::Node;
use crate::{Result, descriptors};

const NAME: &str = "ofi-keeper";
const PERIOD: Duration = Duration::from_millis(10);
/// The period for a while after something happened, since more usually follows.
const HURRIED_PERIOD: Duration = Duration::from_micros(200);
const HURRY_FOR: Duration = Duration::from_millis(2);

/// Dropping it ends the thread.
pub(crate) struct Keeper(Option<(Sender<()>, JoinHandle<()>)>);

impl Keeper {
    pub fn start(nodes: impl Fn() -> Vec<Arc<Node>> + Send + 'static) -> Result<Self> {
        let (stop, stopped) = channel();
        let thread = thread::Builder::new().name(NAME.into()).spawn(move || {
            ofi_tracing::name_thread(NAME);
            let mut hurry_until = Instant::now();
            loop {
                let period = if Instant::now() < hurry_until {
                    HURRIED_PERIOD
                } else {
                    PERIOD
                };
                if stopped.recv_timeout(period) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
                if nodes().iter().filter(|node| tend(node)).count() > 0 {
                    hurry_until = Instant::now() + HURRY_FOR;
                }
                descriptors::sweep();
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

/// A node that panics is shut, so that its callers get errors rather than wait on it.
fn tend(node: &Node) -> bool {
    catch_unwind(AssertUnwindSafe(|| node.tend()))
        .inspect_err(|_| node.abandon())
        .unwrap_or(false)
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
