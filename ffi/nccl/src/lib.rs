//! The C types of NCCL's network plugin interface, `ncclNet_v6_t` to `ncclNet_v12_t`.
//!
//! Names are those of NCCL's headers in Rust's letter case. C enums are integers here, since
//! the other side of the boundary may send a value that this crate does not know.
#![no_std]

pub mod log;
pub mod profiler;
mod properties;
mod result;
pub mod rma;
pub mod slot;
mod table;
pub mod tuner;

use core::ffi::{c_int, c_void};

pub use properties::*;
pub use result::NcclResult;
pub use table::*;

/// Size of the handle that `listen` writes and `connect` reads.
pub const HANDLE_MAXSIZE: usize = 128;
/// Requests that a comm must hold in flight, times `max_recvs` when sending.
pub const MAX_REQUESTS: usize = 32;
/// The largest `max_p2p_bytes` and `max_coll_bytes` that NCCL accepts.
pub const MAX_NET_SIZE_BYTES: usize = 1 << 40;
/// The largest transfer that NCCL hands to a table older than v9.
pub const MAX_NET_SIZE: usize = 1 << 30;
/// The address that `irecv` finds in `*request` when NCCL does not need the completion.
pub const OPTIONAL_RECV_COMPLETION: usize = 0x1;

/// Host memory: a bit of `ptr_support`, and a kind for `reg_mr`.
pub const PTR_HOST: c_int = 0x1;
/// CUDA memory: a bit of `ptr_support`, and a kind for `reg_mr`.
pub const PTR_CUDA: c_int = 0x2;
/// The bit of `ptr_support` that offers `reg_mr_dma_buf`.
pub const PTR_DMABUF: c_int = 0x4;

/// The `net_device_type` of a plugin without device-side code.
pub const NET_DEVICE_HOST: c_int = 0;
/// The `net_device_version` of a plugin without device-side code.
pub const NET_DEVICE_INVALID_VERSION: c_int = 0;
/// An unknown `rail_id` or `plane_id`.
pub const ID_UNDEF: i16 = -1;
/// No traffic class was asked for.
pub const TRAFFIC_CLASS_UNDEF: c_int = -1;
/// An unknown field of [`CommAttr`].
pub const ATTR_UNDEF: i32 = -1;

/// `ncclNetDeviceHandle_t`, from v7.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceHandle {
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub handle: *mut c_void,
    pub size: usize,
    pub needs_proxy_progress: c_int,
}

/// `ncclNetCommConfig_t`, from v10.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

/// `ncclNetCommAttr_t`, from v11.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommAttr {
    pub max_concurrent_peers: i32,
    pub min_concurrent_peers: i32,
    pub max_flows_per_peer: i32,
    pub min_flows_per_peer: i32,
}

/// `ncclNetAttr_t`, from v11.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetAttr {
    pub send_comm_attr: CommAttr,
    pub recv_comm_attr: CommAttr,
    pub op: u32,
    pub algo: u32,
    pub proto: u32,
}

impl CommAttr {
    /// Every field unknown.
    pub const UNDEF: Self = Self {
        max_concurrent_peers: ATTR_UNDEF,
        min_concurrent_peers: ATTR_UNDEF,
        max_flows_per_peer: ATTR_UNDEF,
        min_flows_per_peer: ATTR_UNDEF,
    };
}

impl NetAttr {
    /// `NCCL_NET_ATTR_INIT`: every field unknown.
    pub const UNDEF: Self = Self {
        send_comm_attr: CommAttr::UNDEF,
        recv_comm_attr: CommAttr::UNDEF,
        op: ATTR_UNDEF as u32,
        algo: ATTR_UNDEF as u32,
        proto: ATTR_UNDEF as u32,
    };
}
