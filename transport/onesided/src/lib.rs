//! Puts, gets and signals between the windows of a group of ranks, over the transport's comms.
//!
//! [`order`] decides what happens when, and touches nothing itself. `link` gives it a comm each way
//! to every rank, and `gpu` its CUDA streams. A `hub` holds both for the [`Group`]s of one
//! communicator, and polls them when nobody else does.

mod driver;
mod gpu;
mod group;
mod hub;
mod link;
mod meeting;
pub mod order;

use ofi_transport::{Error, ErrorKind, Result, Runtime};

pub use group::{Group, Ticket};
pub use meeting::Meeting;
pub use order::{Signal, Spot};

/// Says why no group could form, if that is so. It starts nothing.
pub fn check_support() -> Result<()> {
    let cause = match Runtime::current() {
        Err(_) => "the job does not use this plugin's net table",
        Ok(runtime) if runtime.settings().disable_one_sided => "OFI_NCCL_DISABLE_ONE_SIDED is set",
        Ok(_) => return driver::check_driver(),
    };
    Err(Error::new(ErrorKind::Usage, cause))
}
