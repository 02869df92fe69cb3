//! Marks libfabric's sockets close-on-exec. A child that kept them would hide our death from peers.
//!
//! libfabric does not hand out its descriptors, so they are found by the addresses at their ends.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{getpeername, getsockname};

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
    let entries = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()) {
        // SAFETY: if the descriptor has closed meanwhile, the calls below fail or find another address.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let Ok(local) = getsockname(fd) else { continue };
        let mut ends = [Some(local), getpeername(fd).ok().flatten()]
            .into_iter()
            .flatten();
        if ends.any(|end| SocketAddr::try_from(end).is_ok_and(|end| addresses.contains_key(&end))) {
            let _ = fcntl_setfd(fd, FdFlags::CLOEXEC);
        }
    }
}
