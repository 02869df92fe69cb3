//! Runs the code that threads share under loom, which tries the interleavings and the values that
//! the memory model lets a load see. Each ordering is then weakened in turn, and a model must fail.

#[path = "../../src/lane/exchange.rs"]
mod exchange;
#[path = "../../src/worker/sleep.rs"]
mod sleep;
#[path = "../../src/request/status.rs"]
mod status;

mod atomic;
mod lanes;
mod requests;
mod stand_ins;

use stand_ins::{Mutex, MutexGuard, SegQueue};
