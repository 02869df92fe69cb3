//! The signatures of the tables' functions. A suffix is the first version with that signature.

use core::ffi::{c_int, c_void};

use crate::log::Logger;
use crate::profiler::Callback;
use crate::{CommConfig, DeviceHandle, NcclResult, NetAttr};

/// `void*`: a buffer, or an object that only its maker can read.
pub type Ptr = *mut c_void;
/// Where a call stores the object that it made. It arrives holding a stale value.
pub type Out = *mut Ptr;
/// Where a plugin with device-side code stores its handle. It may be null.
pub type DeviceOut = *mut *mut DeviceHandle;

macro_rules! signatures {
    ($($name:ident $(<$generic:ident>)? ($($arg:ident: $type:ty),*);)*) => {$(
        pub type $name $(<$generic>)? = unsafe extern "C" fn($($arg: $type),*) -> NcclResult;
    )*};
}
pub(crate) use signatures;

signatures! {
    InitV6(logger: Option<Logger>);
    InitV10(logger: Option<Logger>, profiler: Option<Callback>);
    InitV11(context: Out, comm_id: u64, config: *mut CommConfig, logger: Option<Logger>,
        profiler: Option<Callback>);
    Devices(count: *mut c_int);
    GetProperties<P>(dev: c_int, properties: *mut P);
    ListenV6(dev: c_int, handle: Ptr, listen_comm: Out);
    ListenV11(context: Ptr, dev: c_int, handle: Ptr, listen_comm: Out);
    ConnectV6(dev: c_int, handle: Ptr, send_comm: Out);
    ConnectV7(dev: c_int, handle: Ptr, send_comm: Out, device: DeviceOut);
    ConnectV10(dev: c_int, config: *mut CommConfig, handle: Ptr, send_comm: Out, device: DeviceOut);
    ConnectV11(context: Ptr, dev: c_int, handle: Ptr, send_comm: Out, device: DeviceOut);
    AcceptV6(listen_comm: Ptr, recv_comm: Out);
    AcceptV7(listen_comm: Ptr, recv_comm: Out, device: DeviceOut);
    RegMrV6(comm: Ptr, data: Ptr, size: c_int, kind: c_int, mhandle: Out);
    RegMrV8(comm: Ptr, data: Ptr, size: usize, kind: c_int, mhandle: Out);
    RegMrDmaBuf(comm: Ptr, data: Ptr, size: usize, kind: c_int, offset: u64, fd: c_int,
        mhandle: Out);
    DeregMr(comm: Ptr, mhandle: Ptr);
    IsendV6(comm: Ptr, data: Ptr, size: c_int, tag: c_int, mhandle: Ptr, request: Out);
    IsendV9(comm: Ptr, data: Ptr, size: usize, tag: c_int, mhandle: Ptr, request: Out);
    IsendV10(comm: Ptr, data: Ptr, size: usize, tag: c_int, mhandle: Ptr, phandle: Ptr,
        request: Out);
    IrecvV6(comm: Ptr, n: c_int, data: *mut Ptr, sizes: *mut c_int, tags: *mut c_int,
        mhandles: *mut Ptr, request: Out);
    IrecvV9(comm: Ptr, n: c_int, data: *mut Ptr, sizes: *mut usize, tags: *mut c_int,
        mhandles: *mut Ptr, request: Out);
    IrecvV10(comm: Ptr, n: c_int, data: *mut Ptr, sizes: *mut usize, tags: *mut c_int,
        mhandles: *mut Ptr, phandles: *mut Ptr, request: Out);
    Iflush(comm: Ptr, n: c_int, data: *mut Ptr, sizes: *mut c_int, mhandles: *mut Ptr,
        request: Out);
    Test(request: Ptr, done: *mut c_int, sizes: *mut c_int);
    Close(comm: Ptr);
    GetDeviceMr(comm: Ptr, mhandle: Ptr, device_mhandle: Out);
    IrecvConsumed(comm: Ptr, n: c_int, request: Ptr);
    MakeVDevice<V>(dev: *mut c_int, members: *mut V);
    Finalize(context: Ptr);
    SetNetAttr(context: Ptr, attr: *mut NetAttr);
}
