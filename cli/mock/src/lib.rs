//! A minimal ncclNet v8 plugin over loopback TCP, for testing the tools that drive plugins.
//!
//! `MOCK_FAULT` spoils the third message that each comm receives: `corrupt` flips its last bit,
//! `stale` leaves the buffer as it was, `short` misreports its size, `error` fails it, `crash`
//! aborts the process and `stall` never completes it. With `hang`, `init` never returns.

use std::collections::VecDeque;
use std::ffi::{CString, c_int};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ptr::null_mut;
use std::{env, slice};

use nccl_net_sys::slot::{DeviceOut, Out, Ptr};
use nccl_net_sys::*;

const OK: NcclResult = NcclResult::SUCCESS;

#[unsafe(export_name = "ncclNetPlugin_v8")]
static TABLE: NetV8 = NetV8 {
    name: c"Mock".as_ptr(),
    init: Some(init),
    devices: Some(devices),
    get_properties: Some(get_properties),
    listen: Some(listen),
    connect: Some(connect),
    accept: Some(accept),
    reg_mr: Some(reg_mr),
    reg_mr_dma_buf: None,
    dereg_mr: Some(dereg_mr),
    isend: Some(isend),
    irecv: Some(irecv),
    iflush: None,
    test: Some(test),
    close_send: Some(close::<Comm>),
    close_recv: Some(close::<Comm>),
    close_listen: Some(close::<TcpListener>),
    get_device_mr: None,
    irecv_consumed: None,
};

struct Comm {
    stream: TcpStream,
    sends: bool,
    fault: String,
    /// Transfers not yet reported done. They finish in order, so the comm is their request too.
    queue: VecDeque<Transfer>,
    finished: usize,
}

/// On the wire, one marker byte and then the data: both sides must name the same size.
struct Transfer {
    data: *mut u8,
    wire: Vec<u8>,
    moved: usize,
}

impl Comm {
    fn open(stream: TcpStream, sends: bool) -> io::Result<Ptr> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let fault = env::var("MOCK_FAULT").unwrap_or_default();
        Ok(boxed(Self {
            stream,
            sends,
            fault,
            queue: VecDeque::new(),
            finished: 0,
        }))
    }

    /// Moves the oldest transfer along, and returns its size once it is whole.
    fn advance(&mut self) -> io::Result<Option<usize>> {
        let transfer = self.queue.front_mut().ok_or(ErrorKind::InvalidInput)?;
        while transfer.moved < transfer.wire.len() {
            let rest = &mut transfer.wire[transfer.moved..];
            match if self.sends {
                self.stream.write(rest)
            } else {
                self.stream.read(rest)
            } {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(moved) => transfer.moved += moved,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        let mut size = transfer.wire.len() - 1;
        let mut deliver = !self.sends;
        if deliver && self.finished == 2 {
            match self.fault.as_str() {
                "corrupt" => transfer.wire[size] ^= 1,
                "stale" => deliver = false,
                "short" => size -= 1,
                "error" => return Err(ErrorKind::Other.into()),
                "crash" => std::process::abort(),
                "stall" => return Ok(None),
                _ => {}
            }
        }
        if deliver {
            // SAFETY: `irecv` was given this many bytes.
            unsafe { transfer.data.copy_from(transfer.wire[1..].as_ptr(), size) };
        }
        self.queue.pop_front();
        self.finished += 1;
        Ok(Some(size))
    }
}

fn boxed<T>(value: T) -> Ptr {
    Box::into_raw(Box::new(value)).cast()
}

/// Stores a call's product in its out-parameter.
unsafe fn give<T>(out: *mut T, product: io::Result<T>) -> NcclResult {
    let Ok(product) = product else {
        return NcclResult::REMOTE_ERROR;
    };
    // SAFETY: NCCL's out-parameters are writable.
    unsafe { out.write(product) };
    OK
}

unsafe extern "C" fn init(logger: Option<log::Logger>) -> NcclResult {
    while env::var("MOCK_FAULT").is_ok_and(|fault| fault == "hang") {
        std::thread::park();
    }
    let interfaces = ["NCCL_SOCKET_IFNAME", "FI_TCP_IFACE"].map(|name| env::var(name).ok());
    let text = CString::new(format!("{interfaces:?}")).unwrap_or_default();
    if let Some(logger) = logger {
        let format = c"mock v%d sees %s".as_ptr();
        // SAFETY: the arguments match the format.
        unsafe {
            logger(
                log::INFO,
                log::NET,
                c"mock".as_ptr(),
                1,
                format,
                8,
                text.as_ptr(),
            )
        };
    }
    OK
}

unsafe extern "C" fn devices(count: *mut c_int) -> NcclResult {
    // SAFETY: an out-parameter.
    unsafe { give(count, Ok(1)) }
}

unsafe extern "C" fn get_properties(_: c_int, out: *mut PropertiesV8) -> NcclResult {
    let properties = PropertiesV12 {
        name: c"mock0".as_ptr(),
        ptr_support: PTR_HOST,
        ..Default::default()
    };
    // SAFETY: an out-parameter.
    unsafe { give(out, Ok(properties.into())) }
}

unsafe extern "C" fn listen(_: c_int, handle: Ptr, out: Out) -> NcclResult {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| {
        listener.set_nonblocking(true)?;
        // SAFETY: a handle has room for a port.
        unsafe {
            handle
                .cast::<u16>()
                .write_unaligned(listener.local_addr()?.port())
        };
        Ok(boxed(listener))
    });
    // SAFETY: an out-parameter.
    unsafe { give(out, listener) }
}

unsafe extern "C" fn connect(_: c_int, handle: Ptr, out: Out, _: DeviceOut) -> NcclResult {
    // SAFETY: `listen` wrote the port.
    let port = unsafe { handle.cast::<u16>().read_unaligned() };
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    // SAFETY: an out-parameter.
    unsafe { give(out, stream.and_then(|stream| Comm::open(stream, true))) }
}

unsafe extern "C" fn accept(listener: Ptr, out: Out, _: DeviceOut) -> NcclResult {
    // SAFETY: `listen` made it.
    let comm = match unsafe { &*listener.cast::<TcpListener>() }.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(null_mut()),
        accepted => accepted.and_then(|(stream, _)| Comm::open(stream, false)),
    };
    // SAFETY: an out-parameter.
    unsafe { give(out, comm) }
}

unsafe extern "C" fn reg_mr(_: Ptr, data: Ptr, _: usize, _: c_int, out: Out) -> NcclResult {
    // SAFETY: an out-parameter.
    unsafe { give(out, Ok(data)) }
}

extern "C" fn dereg_mr(_: Ptr, _: Ptr) -> NcclResult {
    OK
}

unsafe fn post(comm: Ptr, data: Ptr, wire: Vec<u8>, request: Out) -> NcclResult {
    let transfer = Transfer {
        data: data.cast(),
        wire,
        moved: 0,
    };
    // SAFETY: `Comm::open` made it, and one thread uses it at a time.
    unsafe { &mut *comm.cast::<Comm>() }
        .queue
        .push_back(transfer);
    // SAFETY: an out-parameter.
    unsafe { give(request, Ok(comm)) }
}

unsafe extern "C" fn isend(
    comm: Ptr,
    data: Ptr,
    size: c_int,
    _: c_int,
    _: Ptr,
    request: Out,
) -> NcclResult {
    // SAFETY: `data` holds `size` bytes.
    let wire = [&[0][..], unsafe {
        slice::from_raw_parts(data.cast::<u8>(), size as usize)
    }]
    .concat();
    // SAFETY: the arguments are passed on as they came.
    unsafe { post(comm, data, wire, request) }
}

unsafe extern "C" fn irecv(
    comm: Ptr,
    _: c_int,
    data: *mut Ptr,
    sizes: *mut c_int,
    _: *mut c_int,
    _: *mut Ptr,
    request: Out,
) -> NcclResult {
    // SAFETY: `max_recvs` is 1, so each array has one entry.
    unsafe { post(comm, *data, vec![0; *sizes as usize + 1], request) }
}

unsafe extern "C" fn test(request: Ptr, done: *mut c_int, size: *mut c_int) -> NcclResult {
    // SAFETY: a request is its comm.
    let outcome = unsafe { &mut *request.cast::<Comm>() }.advance();
    // SAFETY: an out-parameter, which may be null.
    if let (Ok(Some(moved)), Some(size)) = (&outcome, unsafe { size.as_mut() }) {
        *size = *moved as c_int;
    }
    // SAFETY: an out-parameter.
    unsafe { give(done, outcome.map(|moved| moved.is_some().into())) }
}

unsafe extern "C" fn close<T>(object: Ptr) -> NcclResult {
    // SAFETY: `boxed` made it, and it is closed once.
    drop(unsafe { Box::from_raw(object.cast::<T>()) });
    OK
}
