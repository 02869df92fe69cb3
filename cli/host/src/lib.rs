//! Plays NCCL's part: loads any ncclNet library and drives its table, v6 to v12, through one API.
//!
//! [`Plugin`], [`Context`], [`Listener`], [`SendComm`], [`RecvComm`] and [`Region`] are owners.
//! Each keeps its parent alive and releases itself when dropped, so teardown follows NCCL's
//! order. For what owners rule out, such as null or stale handles, [`Table`] makes the same calls
//! on bare pointers. Every owner can be shared between threads; as in NCCL, only one thread at a
//! time may post and test on a given comm.
//!
//! ```no_run
//! use nccl_net_host::{Buffer, Plugin};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // SAFETY: the library is an ncclNet plugin.
//! let context = unsafe { Plugin::load("libnccl-net-ofi.so", None) }?.init()?;
//! let (listener, mut handle) = context.listen(0)?;
//! let (mut sender, mut receiver) = (None, None);
//! while sender.is_none() || receiver.is_none() {
//!     if sender.is_none() {
//!         sender = context.connect(0, &mut handle)?;
//!     }
//!     if receiver.is_none() {
//!         receiver = listener.accept()?;
//!     }
//! }
//! let sender = sender.unwrap();
//! let region = sender.register(&Buffer::new(4096)?)?;
//! if let Some(mut request) = sender.isend(region.span(0..100).tag(7))? {
//!     let done = request.test()?;
//! }
//! # Ok(()) }
//! ```

mod comm;
mod error;
pub mod log;
mod memory;
mod plugin;
mod properties;
pub mod rendezvous;
pub mod rma;
mod table;
mod transfer;

pub use comm::{Comm, Listener, RecvComm, Region, SendComm};
pub use error::{Error, Result};
pub use memory::{Buffer, Span};
pub use nccl_net_sys::{self as sys, NcclResult};
pub use plugin::{Context, InitOptions, Plugin};
pub use properties::Properties;
pub use table::{Handle, Table, VERSIONS};
pub use transfer::{MAX_GROUP, Request};
