//! The tables that a library exports as `ncclNetPlugin_v6` to `ncclNetPlugin_v12`.

use core::ffi::c_char;

use crate::properties::*;
use crate::slot::*;

/// Every version has the same first 17 slots, of which eight vary in type, and then its own.
macro_rules! table {
    (
        $(#[$doc:meta])*
        $name:ident($properties:ty, $init:ty, $listen:ty, $connect:ty, $accept:ty, $reg_mr:ty,
            $isend:ty, $irecv:ty) { $($slot:ident: $signature:ty),* $(,)? }
    ) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            pub name: *const c_char,
            pub init: Option<$init>,
            pub devices: Option<Devices>,
            pub get_properties: Option<GetProperties<$properties>>,
            pub listen: Option<$listen>,
            pub connect: Option<$connect>,
            pub accept: Option<$accept>,
            pub reg_mr: Option<$reg_mr>,
            pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
            pub dereg_mr: Option<DeregMr>,
            pub isend: Option<$isend>,
            pub irecv: Option<$irecv>,
            pub iflush: Option<Iflush>,
            pub test: Option<Test>,
            pub close_send: Option<Close>,
            pub close_recv: Option<Close>,
            pub close_listen: Option<Close>,
            $(pub $slot: Option<$signature>,)*
        }

        // SAFETY: a table holds only addresses, and following `name` is itself unsafe.
        unsafe impl Sync for $name {}
        // SAFETY: as for `Sync`.
        unsafe impl Send for $name {}
    };
}

table! {
    /// NCCL 2.13 and later.
    NetV6(PropertiesV6, InitV6, ListenV6, ConnectV6, AcceptV6, RegMrV6, IsendV6, IrecvV6) {}
}

table! {
    /// NCCL 2.19 and later: device handles.
    NetV7(PropertiesV7, InitV6, ListenV6, ConnectV7, AcceptV7, RegMrV6, IsendV6, IrecvV6) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
    }
}

table! {
    /// NCCL 2.20 and later: `size_t` registrations.
    NetV8(PropertiesV8, InitV6, ListenV6, ConnectV7, AcceptV7, RegMrV8, IsendV6, IrecvV6) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
    }
}

table! {
    /// NCCL 2.24 and later: `size_t` transfers, virtual devices, optional completion.
    NetV9(PropertiesV9, InitV6, ListenV6, ConnectV7, AcceptV7, RegMrV8, IsendV9, IrecvV9) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_vdevice: MakeVDevice<VDevicePropsV9>,
    }
}

table! {
    /// NCCL 2.26 and later: the profiler and traffic classes.
    NetV10(PropertiesV10, InitV10, ListenV6, ConnectV10, AcceptV7, RegMrV8, IsendV10, IrecvV10) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_vdevice: MakeVDevice<VDevicePropsV9>,
    }
}

table! {
    /// NCCL 2.28 and later: a context for each communicator.
    NetV11(PropertiesV11, InitV11, ListenV11, ConnectV11, AcceptV7, RegMrV8, IsendV10, IrecvV10) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_vdevice: MakeVDevice<VDevicePropsV9>,
        finalize: Finalize,
        set_net_attr: SetNetAttr,
    }
}

table! {
    /// NCCL 2.30 and later: rail and plane ids, virtual devices of eight.
    NetV12(PropertiesV12, InitV11, ListenV11, ConnectV11, AcceptV7, RegMrV8, IsendV10, IrecvV10) {
        get_device_mr: GetDeviceMr,
        irecv_consumed: IrecvConsumed,
        make_vdevice: MakeVDevice<VDevicePropsV12>,
        finalize: Finalize,
        set_net_attr: SetNetAttr,
    }
}
