//! libfabric's objects as owners. Each closes itself and holds what it was opened from, so they
//! close in the right order.
//!
//! Domains use `FI_THREAD_DOMAIN`: a domain and its objects share `Rc`s, which keeps them on one
//! thread at a time.

/// Calls through an object's operation table, as libfabric's inline functions do.
macro_rules! call {
    ($object:expr => $table:ident.$function:ident($($argument:expr),*)) => {
        (*(*$object).$table).$function.expect(stringify!($function))($($argument),*)
    };
}

mod address;
mod completion;
mod connection;
mod context;
mod domain;
mod endpoint;
mod error;
mod fid;
mod info;
mod library;
mod region;
mod transfer;

pub use address::Name;
pub use completion::{Batch, Completion, CompletionQueue, Failure};
pub use connection::{ConnectionEvent, ConnectionRequest, EventQueue, Listener};
pub use context::{Context, Contexts};
pub use domain::{Domain, Fabric};
pub use endpoint::{Endpoint, EndpointOption, SharedReceives};
pub use error::{Error, Result};
pub use info::{Info, Query};
pub use libfabric_sys as sys;
pub use library::Libfabric;
pub use region::{Memory, MemoryKind, Region};
pub use transfer::{Local, Posted, Remote};
