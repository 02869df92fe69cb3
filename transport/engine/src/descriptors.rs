//! libfabric's sockets. It does not hand them out, so they are found by the addresses at their ends.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::sockopt::socket_type;
use rustix::net::{Shutdown, SocketType, getpeername, getsockname, shutdown};

/// A connectionless endpoint makes its sockets some time after it learns of a peer.
const WATCH_FOR: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_millis(200);

struct Watched {
    /// Each address, and when to stop looking for it.
    addresses: HashMap<SocketAddr, Instant>,
    /// `None` if an address has been added since.
    swept: Option<Instant>,
}

static WATCHED: Mutex<Option<Watched>> = Mutex::new(None);

/// Notes that one of our sockets has, or soon will have, this address at either end.
pub(crate) fn watch(address: SocketAddr) {
    let mut watched = WATCHED.lock();
    let watched = watched.get_or_insert_with(|| Watched {
        addresses: HashMap::new(),
        swept: None,
    });
    watched
        .addresses
        .insert(address, Instant::now() + WATCH_FOR);
    watched.swept = None;
}

/// Marks the watched sockets close-on-exec. A child that kept them would hide our death from peers.
pub(crate) fn sweep() {
    let now = Instant::now();
    let addresses = {
        let mut guard = WATCHED.lock();
        let Some(watched) = guard
            .as_mut()
            .filter(|watched| watched.swept.is_none_or(|swept| now - swept > SWEEP_EVERY))
        else {
            return;
        };
        watched.swept = Some(now);
        let addresses = watched.addresses.clone();
        watched.addresses.retain(|_, until| *until > now);
        guard.take_if(|watched| watched.addresses.is_empty());
        addresses
    };
    each_socket(|fd, local| {
        let peer = || SocketAddr::try_from(getpeername(fd).ok()??).ok();
        if addresses.contains_key(&local)
            || peer().is_some_and(|peer| addresses.contains_key(&peer))
        {
            let _ = fcntl_setfd(fd, FdFlags::CLOEXEC);
        }
    });
}

/// Ends a listener and every connection that it has accepted, leaving their descriptors open.
pub(crate) fn hang_up(listener: SocketAddr) {
    each_socket(|fd, local| {
        if local == listener && socket_type(fd) == Ok(SocketType::STREAM) {
            let _ = shutdown(fd, Shutdown::Both);
        }
    });
}

/// Visits the process's IP sockets, each with its own address.
fn each_socket(mut visit: impl FnMut(BorrowedFd, SocketAddr)) {
    let entries = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()) {
        // SAFETY: if the descriptor has closed meanwhile, the call fails or finds another address.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        if let Some(local) = getsockname(fd).ok().and_then(|name| name.try_into().ok()) {
            visit(fd, local);
        }
    }
}
