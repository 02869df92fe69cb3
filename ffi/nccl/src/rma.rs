//! The tables of one-sided operations: `ncclGinPlugin_v11` and `v13`, `ncclRmaPlugin_v14` to `v16`.
//!
//! A `group` is what `connect` makes, and a `context` what `create_context` makes of a group.

use core::ffi::{c_char, c_int};

use crate::log::Logger;
use crate::slot::{
    Close, DeregMr, DeviceOut, Devices, Finalize, GetProperties, ListenV11, Out, Ptr, signatures,
};
use crate::{NcclResult, PropertiesV11, PropertiesV12};

/// The `net_device_type` of a plugin that NCCL's own proxy thread drives.
pub const NET_DEVICE_GIN_PROXY: c_int = 2;
/// Adds one, whatever the value.
pub const SIGNAL_OP_INC: u32 = 1;
pub const SIGNAL_OP_ADD: u32 = 2;

/// `ncclGinConfig_v13_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct GinConfig {
    pub n_signals: c_int,
    pub n_counters: c_int,
    pub n_contexts: c_int,
    pub queue_depth: c_int,
    pub traffic_class: c_int,
}

/// `ncclRmaConfig_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RmaConfig {
    pub n_contexts: c_int,
    pub traffic_class: c_int,
    pub rank_stride: c_int,
}

/// `ncclRmaProperties_v16_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RmaProperties {
    pub flushes_all_puts_on_any_signal: bool,
}

signatures! {
    Init(instance: Out, comm_id: u64, logger: Option<Logger>);
    GetRmaProperties(object: Ptr, properties: *mut RmaProperties);
    Connect(instance: Ptr, handles: *mut Ptr, ranks: c_int, rank: c_int, listen_comm: Ptr, group: Out);
    CreateContextV11(group: Ptr, signals: c_int, counters: c_int, context: Out, device: DeviceOut);
    CreateContextV13(group: Ptr, config: *mut GinConfig, context: Out, device: DeviceOut);
    CreateContextV14(group: Ptr, config: *mut RmaConfig, context: Out);
    RegMrSymV11(group: Ptr, data: Ptr, size: usize, kind: c_int, flags: u64, mhandle: Out,
        gin_handle: Out);
    RegMrSymV14(group: Ptr, data: Ptr, size: usize, kind: c_int, flags: u64, mhandle: Out);
    RegMrSymDmaBufV11(group: Ptr, data: Ptr, size: usize, kind: c_int, offset: u64, fd: c_int,
        flags: u64, mhandle: Out, gin_handle: Out);
    RegMrSymDmaBufV14(group: Ptr, data: Ptr, size: usize, kind: c_int, offset: u64, fd: c_int,
        flags: u64, mhandle: Out);
    IputV11(group: Ptr, src_offset: u64, src: Ptr, size: usize, dst_offset: u64, dst: Ptr,
        rank: u32, request: Out);
    MoveV13(context: Ptr, index: c_int, src_offset: u64, src: Ptr, size: usize, dst_offset: u64,
        dst: Ptr, rank: u32, request: Out);
    MoveV15(context: Ptr, index: c_int, src_offset: u64, src: Ptr, size: usize, dst_offset: u64,
        dst: Ptr, rank: u32, flags: u32, request: Out);
    IputSignalV11(group: Ptr, src_offset: u64, src: Ptr, size: usize, dst_offset: u64, dst: Ptr,
        rank: u32, signal_offset: u64, signal: Ptr, value: u64, op: u32, request: Out);
    IputSignalV13(context: Ptr, index: c_int, src_offset: u64, src: Ptr, size: usize,
        dst_offset: u64, dst: Ptr, rank: u32, signal_offset: u64, signal: Ptr, value: u64, op: u32,
        request: Out);
    IputSignalV14(context: Ptr, index: c_int, src_offset: u64, src: Ptr, size: usize,
        dst_offset: u64, dst: Ptr, rank: u32, signal_offset: u64, signal: Ptr, value: u64, op: u32,
        strong: bool, request: Out);
    IputSignalV15(context: Ptr, index: c_int, src_offset: u64, src: Ptr, size: usize,
        dst_offset: u64, dst: Ptr, rank: u32, signal_offset: u64, signal: Ptr, value: u64, op: u32,
        strong: bool, flags: u32, request: Out);
    Iflush(context: Ptr, index: c_int, mhandle: Ptr, rank: u32, request: Out);
    Test(group: Ptr, request: Ptr, done: *mut c_int);
    Progress(context: Ptr);
    QueryLastError(context: Ptr, has_error: *mut bool);
}

/// Versions differ in the slots after `devices`, in those after `close_listen`, and in four types.
macro_rules! table {
    (
        $(#[$doc:meta])*
        $name:ident($properties:ty, $create_context:ty, $reg_mr_sym:ty, $reg_mr_sym_dma_buf:ty)
        { $($early:ident: $early_type:ty),* } { $($operation:ident: $operation_type:ty),* }
    ) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            pub name: *const c_char,
            pub init: Option<Init>,
            pub devices: Option<Devices>,
            $(pub $early: Option<$early_type>,)*
            pub get_properties: Option<GetProperties<$properties>>,
            pub listen: Option<ListenV11>,
            pub connect: Option<Connect>,
            pub create_context: Option<$create_context>,
            pub reg_mr_sym: Option<$reg_mr_sym>,
            pub reg_mr_sym_dma_buf: Option<$reg_mr_sym_dma_buf>,
            pub dereg_mr_sym: Option<DeregMr>,
            pub destroy_context: Option<Close>,
            pub close_coll: Option<Close>,
            pub close_listen: Option<Close>,
            $(pub $operation: Option<$operation_type>,)*
            pub test: Option<Test>,
            /// `ginProgress` or `rmaProgress`. In v11 it takes the group.
            pub progress: Option<Progress>,
            pub query_last_error: Option<QueryLastError>,
            pub finalize: Option<Finalize>,
        }

        // SAFETY: a table holds only addresses, and following `name` is itself unsafe.
        unsafe impl Sync for $name {}
    };
}

table! {
    /// NCCL 2.28.7 to 2.30.4.
    GinV11(PropertiesV11, CreateContextV11, RegMrSymV11, RegMrSymDmaBufV11) {}
    { iput: IputV11, iput_signal: IputSignalV11 }
}

table! {
    /// NCCL 2.30.3 and later: contexts, gets and flushes.
    GinV13(PropertiesV12, CreateContextV13, RegMrSymV11, RegMrSymDmaBufV11) {}
    { iput: MoveV13, iput_signal: IputSignalV13, iget: MoveV13, iflush: Iflush }
}

table! {
    /// NCCL 2.30.7 and later: no device handles, and signals that may be weak.
    RmaV14(PropertiesV12, CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14) {}
    { iput: MoveV13, iput_signal: IputSignalV14, iget: MoveV13, iflush: Iflush }
}

table! {
    /// Adds flags to operations.
    RmaV15(PropertiesV12, CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14) {}
    { iput: MoveV15, iput_signal: IputSignalV15, iget: MoveV15, iflush: Iflush }
}

table! {
    /// NCCL 2.32 and later: properties of its own.
    RmaV16(PropertiesV12, CreateContextV14, RegMrSymV14, RegMrSymDmaBufV14)
    { get_rma_properties: GetRmaProperties }
    { iput: MoveV15, iput_signal: IputSignalV15, iget: MoveV15, iflush: Iflush }
}
