//! The data calls, each reduced to a `Request`.

use std::ffi::c_void;

use libfabric_sys::*;

use super::endpoint;
use super::object::operations;
use crate::model::nic_thread;
use crate::model::request::Verb::{Read, Recv, Send, Write};
use crate::model::request::{Form, Part, Request, Verb};
use crate::rules::Rule;
use crate::settings::settings;

type In = *const c_void;
type Out = *mut c_void;

fn plain(
    verb: Verb,
    buffer: In,
    len: usize,
    descriptor: Out,
    peer: fi_addr_t,
    context: Out,
) -> Request {
    let parts = vec![Part {
        address: buffer as usize,
        len,
        descriptor: descriptor as usize,
    }];
    Request {
        verb,
        parts,
        peer,
        context: context as usize,
        ..Request::default()
    }
}

fn injected(verb: Verb, buffer: In, len: usize, peer: fi_addr_t) -> Request {
    let parts = vec![Part {
        address: buffer as usize,
        len,
        descriptor: 0,
    }];
    Request {
        verb,
        form: Form::Inject,
        parts,
        peer,
        ..Request::default()
    }
}

/// # Safety
/// The message has `iov_count` iovs, and as many descriptors or none.
unsafe fn flagged(verb: Verb, message: fi_msg, flags: u64) -> Request {
    let part = |index| {
        // SAFETY: the index is below `iov_count`.
        let (iov, descriptor) = unsafe {
            (
                *message.msg_iov.add(index),
                if message.desc.is_null() {
                    0
                } else {
                    *message.desc.add(index) as usize
                },
            )
        };
        Part {
            address: iov.iov_base as usize,
            len: iov.iov_len,
            descriptor,
        }
    };
    Request {
        verb,
        form: Form::Flagged(flags),
        parts: (0..message.iov_count).map(part).collect(),
        peer: message.addr,
        context: message.context as usize,
        immediate: (flags & FI_REMOTE_CQ_DATA != 0).then_some(message.data),
        ..Request::default()
    }
}

/// # Safety
/// As for `flagged`.
unsafe fn flagged_tagged(verb: Verb, message: fi_msg_tagged, flags: u64) -> Request {
    let fi_msg_tagged {
        msg_iov,
        desc,
        iov_count,
        addr,
        tag,
        ignore,
        context,
        data,
    } = message;
    // SAFETY: the caller vouches for the arrays.
    let request = unsafe {
        flagged(
            verb,
            fi_msg {
                msg_iov,
                desc,
                iov_count,
                addr,
                context,
                data,
            },
            flags,
        )
    };
    Request {
        tag: Some(tag),
        ignore: if verb == Recv { ignore } else { 0 },
        ..request
    }
}

/// # Safety
/// As for `flagged`, and the message has `rma_iov_count` remote iovs.
unsafe fn post_rma(endpoint: *mut fid_ep, verb: Verb, message: fi_msg_rma, flags: u64) -> isize {
    let fi_msg_rma {
        msg_iov,
        desc,
        iov_count,
        addr,
        rma_iov,
        rma_iov_count,
        context,
        data,
    } = message;
    // SAFETY: the caller vouches for the arrays.
    let (request, remote) = unsafe {
        (
            flagged(
                verb,
                fi_msg {
                    msg_iov,
                    desc,
                    iov_count,
                    addr,
                    context,
                    data,
                },
                flags,
            ),
            (rma_iov_count == 1).then(|| *rma_iov),
        )
    };
    match remote.filter(|remote| remote.len == request.len()) {
        // SAFETY: the endpoint is ours.
        Some(remote) => unsafe {
            post(
                endpoint,
                &Request {
                    address: remote.addr,
                    key: remote.key,
                    ..request
                },
            )
        },
        None => -Rule::Api.broken(
            FI_EINVAL,
            format_args!("RMA needs one remote iov, as long as the local ones together"),
        ) as isize,
    }
}

unsafe fn post(endpoint: *mut fid_ep, request: &Request) -> isize {
    // SAFETY: these tables belong to our endpoints only.
    let status = unsafe {
        endpoint::with(endpoint, |endpoint, resources| {
            endpoint.post(request, resources)
        })
    };
    if settings().instant {
        nic_thread::catch_up();
    }
    status as isize
}

/// Defines C functions that take an endpoint and these arguments, and post that request.
macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) => $request:expr;)*) => {$(
        unsafe extern "C" fn $name(endpoint: *mut fid_ep, $($argument: $type),*) -> isize {
            // SAFETY: the arguments are as libfabric's manual describes them.
            unsafe { post(endpoint, &$request) }
        }
    )*};
}

calls! {
    recv(buf: Out, len: usize, desc: Out, peer: u64, context: Out)
        => plain(Recv, buf, len, desc, peer, context);
    recvmsg(message: *const fi_msg, flags: u64) => flagged(Recv, *message, flags);
    send(buf: In, len: usize, desc: Out, peer: u64, context: Out)
        => plain(Send, buf, len, desc, peer, context);
    sendmsg(message: *const fi_msg, flags: u64) => flagged(Send, *message, flags);
    senddata(buf: In, len: usize, desc: Out, data: u64, peer: u64, context: Out)
        => Request { immediate: Some(data), ..plain(Send, buf, len, desc, peer, context) };
    inject(buf: In, len: usize, peer: u64) => injected(Send, buf, len, peer);
    injectdata(buf: In, len: usize, data: u64, peer: u64)
        => Request { immediate: Some(data), ..injected(Send, buf, len, peer) };

    trecv(buf: Out, len: usize, desc: Out, peer: u64, tag: u64, ignore: u64, context: Out)
        => Request { tag: Some(tag), ignore, ..plain(Recv, buf, len, desc, peer, context) };
    trecvmsg(message: *const fi_msg_tagged, flags: u64) => flagged_tagged(Recv, *message, flags);
    tsend(buf: In, len: usize, desc: Out, peer: u64, tag: u64, context: Out)
        => Request { tag: Some(tag), ..plain(Send, buf, len, desc, peer, context) };
    tsendmsg(message: *const fi_msg_tagged, flags: u64) => flagged_tagged(Send, *message, flags);
    tsenddata(buf: In, len: usize, desc: Out, data: u64, peer: u64, tag: u64, context: Out)
        => Request {
            tag: Some(tag), immediate: Some(data), ..plain(Send, buf, len, desc, peer, context)
        };
    tinject(buf: In, len: usize, peer: u64, tag: u64)
        => Request { tag: Some(tag), ..injected(Send, buf, len, peer) };
    tinjectdata(buf: In, len: usize, data: u64, peer: u64, tag: u64)
        => Request { tag: Some(tag), immediate: Some(data), ..injected(Send, buf, len, peer) };

    read(buf: Out, len: usize, desc: Out, peer: u64, address: u64, key: u64, context: Out)
        => Request { address, key, ..plain(Read, buf, len, desc, peer, context) };
    write(buf: In, len: usize, desc: Out, peer: u64, address: u64, key: u64, context: Out)
        => Request { address, key, ..plain(Write, buf, len, desc, peer, context) };
    writedata(
        buf: In, len: usize, desc: Out, data: u64, peer: u64, address: u64, key: u64, context: Out
    ) => Request {
        address, key, immediate: Some(data), ..plain(Write, buf, len, desc, peer, context)
    };
    inject_write(buf: In, len: usize, peer: u64, address: u64, key: u64)
        => Request { address, key, ..injected(Write, buf, len, peer) };
    inject_writedata(buf: In, len: usize, data: u64, peer: u64, address: u64, key: u64)
        => Request { address, key, immediate: Some(data), ..injected(Write, buf, len, peer) };
}

unsafe extern "C" fn readmsg(
    endpoint: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: fi_readmsg takes a valid message.
    unsafe { post_rma(endpoint, Read, *message, flags) }
}

unsafe extern "C" fn writemsg(
    endpoint: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: fi_writemsg takes a valid message.
    unsafe { post_rma(endpoint, Write, *message, flags) }
}

pub fn message_operations() -> *mut fi_ops_msg {
    operations!(fi_ops_msg {
        recv: recv,
        recvmsg: recvmsg,
        send: send,
        sendmsg: sendmsg,
        senddata: senddata,
        inject: inject,
        injectdata: injectdata
    })
}

pub fn tagged_operations() -> *mut fi_ops_tagged {
    operations!(fi_ops_tagged {
        recv: trecv,
        recvmsg: trecvmsg,
        send: tsend,
        sendmsg: tsendmsg,
        senddata: tsenddata,
        inject: tinject,
        injectdata: tinjectdata
    })
}

pub fn rma_operations() -> *mut fi_ops_rma {
    operations!(fi_ops_rma {
        read: read,
        readmsg: readmsg,
        write: write,
        writemsg: writemsg,
        writedata: writedata,
        inject: inject_write,
        injectdata: inject_writedata
    })
}
