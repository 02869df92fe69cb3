//! A connected group, as its callers use it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ofi_transport::{DmaBuf, Error, ErrorKind, Properties, Result};

use crate::hub::{Hub, Members, State};
use crate::link::Link;
use crate::meeting::PAUSE;
use crate::order::{
    Access, Bytes, Milestone, Note, Offer, Peer, SLOT_SIZE, Signal, Spot, Window, Windows,
};

/// How long deregistering and closing let transfers finish before they abort them.
const GRACE: Duration = Duration::from_secs(1);
const RANK_BITS: u32 = u64::BITS - Milestone::BITS - 2;

/// An operation, as its rank and milestone. It is never zero, and needs no freeing.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub u64);

impl Ticket {
    fn new(rank: usize, milestone: Milestone) -> Self {
        let (count, replied) = match milestone {
            Milestone::Applied(count) => (count, 0),
            Milestone::Replied(count) => (count, 1),
        };
        let fields = (count << 1 | replied) << RANK_BITS | rank as u64;
        Self(fields << 1 | 1)
    }

    fn open(self) -> (usize, Milestone) {
        let count = self.0 >> (RANK_BITS + 2);
        let milestone = match self.0 >> (RANK_BITS + 1) & 1 {
            0 => Milestone::Applied(count),
            _ => Milestone::Replied(count),
        };
        ((self.0 >> 1) as usize % Group::MAX_RANKS, milestone)
    }
}

/// Dropping it closes it, after which nothing touches its windows.
pub struct Group {
    hub: Arc<Hub>,
    key: usize,
    gpudirect: bool,
    max_message: usize,
}

impl Group {
    pub const MAX_RANKS: usize = 1 << RANK_BITS;

    pub(crate) fn new(hub: Arc<Hub>, peers: Vec<Peer<Link>>, device: &Properties) -> Self {
        let path = if device.gpudirect {
            "GPUDirect"
        } else {
            "pinned buffers"
        };
        tracing::info!(
            "one-sided group of {} ranks on {:?}; GPU windows use {path}",
            peers.len(),
            device.name
        );
        let key = hub.state.lock().groups.insert(Members {
            peers,
            ..Members::default()
        });
        Self {
            hub,
            key,
            gpudirect: device.gpudirect,
            max_message: device.max_message,
        }
    }

    /// Polls until `done`, without keeping other threads from the lock.
    fn wait(&self, mut done: impl FnMut(&mut State) -> Result<bool>) -> Result<()> {
        loop {
            let mut state = self.hub.state.lock();
            state.poll();
            if done(&mut state)? {
                return Ok(());
            }
            drop(state);
            std::thread::sleep(PAUSE);
        }
    }

    /// Gives every peer a bounded time to become `ready`.
    fn allow(&self, mut ready: impl FnMut(&mut Peer<Link>) -> bool) {
        let deadline = Instant::now() + GRACE;
        let _ = self.wait(|state| {
            Ok(state.group(self.key).0.iter_mut().all(&mut ready) || Instant::now() > deadline)
        });
    }

    /// Returns the window's number once every rank has registered its side. Sizes may differ.
    ///
    /// # Safety
    /// The memory stays allocated until it is deregistered, or the group is dropped.
    pub unsafe fn register(
        &self,
        address: usize,
        len: usize,
        on_gpu: bool,
        dmabuf: Option<DmaBuf>,
    ) -> Result<u32> {
        let (access, longest) = match (on_gpu, self.gpudirect) {
            (false, _) => (Access::Host, self.max_message),
            (true, true) => (Access::Direct, self.max_message),
            (true, false) => (Access::Staged, SLOT_SIZE.min(self.max_message)),
        };
        let mut state = self.hub.state.lock();
        let id = state.groups[self.key].registrations;
        // SAFETY: the caller vouches for it.
        let attached = unsafe {
            self.attach(
                &mut state,
                id,
                Window {
                    address,
                    len,
                    access,
                },
                dmabuf,
            )
        };
        let offer = attached.is_ok().then_some(Offer {
            len: len as u64,
            longest: longest as u64,
        });
        state.groups[self.key].announce(offer);
        drop(state);
        let outcome = attached.and_then(|()| self.await_window(id));
        outcome
            .map(|()| id)
            .inspect_err(|_| _ = self.deregister(id))
    }

    /// A rank whose set-up has failed elsewhere can stay alive and never register, so this has a deadline.
    fn await_window(&self, id: u32) -> Result<()> {
        let (start, limit) = (
            Instant::now(),
            self.hub.context.runtime().settings().peer_timeout,
        );
        self.wait(|state| {
            let mut missing = Vec::new();
            for (rank, peer) in state.group(self.key).0.iter_mut().enumerate() {
                if !peer.has_window(id)? { missing.push(rank); }
            }
            if missing.is_empty() || start.elapsed() < limit { return Ok(missing.is_empty()); }
            Err(Error::new(ErrorKind::Remote, format_args!("ranks {missing:?} have not registered their side of the window within {limit:?} (OFI_NCCL_PEER_TIMEOUT)")))
        })
    }

    /// Takes this rank's turn in a registration that it cannot make.
    pub fn refuse_window(&self) {
        self.hub.state.lock().groups[self.key].announce(None);
    }

    /// # Safety
    /// As for `register`.
    unsafe fn attach(
        &self,
        state: &mut State,
        id: u32,
        window: Window,
        dmabuf: Option<DmaBuf>,
    ) -> Result<()> {
        let Window {
            address,
            len,
            access,
        } = window;
        state.groups[self.key].windows.0.insert(id, window);
        if address == 0 || address.checked_add(len).is_none() {
            return Err(Error::argument(format_args!(
                "{len} bytes at {address:#x} are not memory"
            )));
        }
        let settings = self.hub.context.runtime().settings();
        let staging = match access {
            Access::Host => None,
            _ => state.memory.open_gpu(settings, access == Access::Staged)?,
        };
        let bytes = staging.unwrap_or(Bytes {
            region: id,
            address,
            len,
        });
        let dmabuf = dmabuf.filter(|_| access == Access::Direct);
        for peer in state.group(self.key).0 {
            // SAFETY: the caller vouches for a window, and the staging buffers outlive every link.
            unsafe {
                peer.link()?
                    .register(bytes, access == Access::Direct, dmabuf.as_ref())
            }?;
        }
        Ok(())
    }

    /// Once it returns, nothing touches the window. Peers whose transfers still use it are aborted.
    pub fn deregister(&self, id: u32) -> Result<()> {
        self.allow(|peer| !peer.uses(id));
        let mut state = self.hub.state.lock();
        if state.groups[self.key].windows.0.remove(&id).is_none() {
            return Err(Error::argument("the window is not registered"));
        }
        let (peers, local) = state.group(self.key);
        for peer in peers {
            if peer.uses(id) {
                peer.end(
                    Error::new(
                        ErrorKind::Usage,
                        "a window was deregistered while they used it",
                    ),
                    local.pool,
                );
            }
            peer.forget_window(id);
            if let Ok(link) = peer.link() {
                link.deregister(id);
            }
        }
        drop(state);
        self.wait_for_streams()
    }

    fn close_peers(&self, chosen: impl Fn(&Peer<Link>) -> bool) {
        let mut state = self.hub.state.lock();
        let (peers, local) = state.group(self.key);
        for peer in peers.iter_mut().filter(|peer| chosen(peer)) {
            peer.end(
                Error::new(ErrorKind::Usage, "the group is closed"),
                local.pool,
            );
        }
    }

    fn wait_for_streams(&self) -> Result<()> {
        self.wait(|state| state.pool.reclaim(&mut state.memory))
    }

    fn start(
        &self,
        rank: usize,
        queue: impl FnOnce(&mut Peer<Link>, &Windows) -> Result<Milestone>,
    ) -> Result<Ticket> {
        let mut state = self.hub.state.lock();
        // NCCL 2.28 learns of a failure only from the next operation, whatever its rank.
        state.groups[self.key].check()?;
        let (peers, mut local) = state.group(self.key);
        let peer = member(peers, rank)?;
        let milestone = queue(peer, local.windows)?;
        peer.start(&mut local);
        Ok(Ticket::new(rank, milestone))
    }

    /// Finishes when `rank` has the data and the signal, which follows all earlier puts to it.
    pub fn put(
        &self,
        rank: usize,
        from: Spot,
        to: Spot,
        len: usize,
        signal: Option<Signal>,
    ) -> Result<Ticket> {
        self.start(rank, |peer, windows| {
            peer.put(from, to, len as u64, signal, windows)
        })
    }

    /// Finishes when the data is visible here.
    pub fn get(&self, rank: usize, from: Spot, to: Spot, len: usize) -> Result<Ticket> {
        self.start(rank, |peer, windows| {
            peer.get(from, to, len as u64, windows)
        })
    }

    /// Finishes after all earlier operations with `rank`.
    pub fn flush(&self, rank: usize) -> Result<Ticket> {
        self.get(rank, Spot::default(), Spot::default(), 0)
    }

    pub fn test(&self, ticket: Ticket) -> Result<bool> {
        let (rank, milestone) = ticket.open();
        let mut state = self.hub.state.lock();
        let reached =
            |state: &mut State| member(state.group(self.key).0, rank)?.has_reached(milestone);
        if reached(&mut state)? {
            return Ok(true);
        }
        self.hub.attend();
        state.poll();
        reached(&mut state)
    }

    /// Serves the other ranks' operations, and then reports as `check` does.
    pub fn progress(&self) -> Result<()> {
        self.hub.attend();
        let mut state = self.hub.state.lock();
        state.poll();
        state.groups[self.key].check()
    }

    /// Fails once any rank has died or aborted.
    pub fn check(&self) -> Result<()> {
        self.hub.state.lock().groups[self.key].check()
    }
}

fn member(peers: &mut [Peer<Link>], rank: usize) -> Result<&mut Peer<Link>> {
    let ranks = peers.len();
    let outside = || {
        Error::argument(format_args!(
            "there is no rank {rank} in a group of {ranks}"
        ))
    };
    peers.get_mut(rank).ok_or_else(outside)
}

impl Drop for Group {
    fn drop(&mut self) {
        self.allow(|peer| peer.is_idle());
        self.close_peers(|peer| !peer.is_idle());
        for peer in self.hub.state.lock().group(self.key).0 {
            peer.tell(Note::Goodbye);
        }
        self.allow(|peer| {
            peer.is_idle()
                && peer
                    .link()
                    .and_then(|link| link.out.has_told_all())
                    .unwrap_or(true)
        });
        self.close_peers(|_| true);
        self.hub.state.lock().groups.remove(self.key);
        if let Err(error) = self.wait_for_streams() {
            tracing::warn!("while closing a one-sided group: {error}");
        }
    }
}
