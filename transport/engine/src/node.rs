//! A protocol node on its rails, behind the one lock that a call takes.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ofi_protocol::{Config, PeerId, TICK};
use parking_lot::Mutex;

use crate::events::{dispatch, dispatch_completions, settle};
use crate::rails::Rails;
use crate::{Error, Result};

/// How long a closing node waits for its farewells to leave.
const FAREWELL_PATIENCE: Duration = Duration::from_millis(20);
const LINGER_PAUSE: Duration = Duration::from_micros(50);

pub(crate) type Core = ofi_protocol::Node<Rails>;

pub(crate) struct Node {
    /// `None` once it has shut down.
    state: Mutex<Option<State>>,
    /// Counts polls, so that a sweep over many requests needs only one.
    polls: AtomicU32,
    /// The count that the keeper last saw.
    polls_tended: AtomicU32,
    /// Asks whoever is polling to do the chores, so that the keeper need not take the lock from them.
    chores_due: AtomicBool,
}

struct State {
    core: Core,
    next_tick: Instant,
}

impl Node {
    pub fn new(config: Config, rails: Rails) -> Self {
        let state = State {
            core: Core::new(config, rails),
            next_tick: Instant::now() + TICK,
        };
        Self {
            state: Mutex::new(Some(state)),
            polls: 0.into(),
            polls_tended: 0.into(),
            chores_due: false.into(),
        }
    }

    #[inline(always)]
    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> T) -> Result<T> {
        match &mut *self.state.lock() {
            Some(state) => Ok(action(state)),
            None => Err(shut_down()),
        }
    }

    /// Calls the protocol, and then gives it the events that the call caused.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> Result<T> {
        self.with_state(
            #[inline(always)]
            |state| {
                let result = action(&mut state.core);
                if !state.core.io.events.is_empty() {
                    settle(&mut state.core);
                }
                result
            },
        )
    }

    /// Like `with`, after a poll that also drives connection set-up, and with a flush at the end.
    pub fn with_attention<T>(&self, action: impl FnOnce(&mut Core) -> T) -> Result<T> {
        self.with_state(|state| {
            self.progress(state, true);
            let result = action(&mut state.core);
            settle(&mut state.core);
            result
        })
    }

    /// Like `with`, for a call that may fence links or leave records to send.
    pub fn with_flush<T>(&self, action: impl FnOnce(&mut Core) -> T) -> Result<T> {
        self.with(|core| {
            let result = action(core);
            settle(core);
            result
        })
    }

    #[inline]
    pub fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    #[inline(never)]
    pub fn poll(&self) -> Result<()> {
        self.with_state(
            #[inline(always)]
            |state| {
                self.progress(state, false);
            },
        )
    }

    /// Returns whether anything happened. `attentive` also looks for connections that nobody expects.
    #[inline(always)]
    fn progress(&self, state: &mut State, attentive: bool) -> bool {
        self.polls.store(self.polls().wrapping_add(1), Relaxed);
        let core = &mut state.core;
        core.flush_due();
        let mut eventful = false;
        for rail in 0..core.io.ports.len() {
            let rails = &mut core.io;
            let port = &mut rails.ports[rail];
            if port.read(&mut rails.events) {
                eventful = true;
                dispatch_completions(core, rail);
            }
            let rails = &mut core.io;
            if attentive || rails.ports[rail].is_connecting() {
                rails.ports[rail].poll_connections(&mut rails.events);
            }
        }
        if !core.io.flushes.is_empty() {
            core.io.post_flushes();
        }
        if !core.io.events.is_empty() || core.io.lanes.are_open() {
            eventful |= dispatch(core);
        }
        if self.chores_due.load(Relaxed) {
            self.chores_due.store(false, Relaxed);
            eventful |= state.do_chores();
            settle(&mut state.core);
        } else if eventful {
            core.flush_due();
            if !core.io.events.is_empty() {
                settle(core);
            }
        }
        eventful
    }

    /// The keeper's visit. Returns whether it found something happening that nobody else polls for.
    pub fn tend(&self) -> bool {
        self.chores_due.store(true, Relaxed);
        let unattended = self.polls() == self.polls_tended.load(Relaxed);
        let eventful = unattended
            && self
                .with_state(|state| self.progress(state, false))
                .unwrap_or(false);
        self.polls_tended.store(self.polls(), Relaxed);
        eventful
    }

    /// Polls until the peers have what they need from us, or have been silent too long.
    pub fn linger(&self, peers: &[PeerId], awaits: fn(&mut Core, PeerId) -> bool) {
        let waiting =
            |core: &mut Core| peers.iter().filter(|&&peer| awaits(core, peer)).count() > 0;
        if self.with_flush(waiting).unwrap_or(false) {
            while self.with_attention(waiting).unwrap_or(false) {
                std::thread::sleep(LINGER_PAUSE);
            }
        }
    }

    pub fn shut_down(&self) {
        let peers = self.with(|core| core.peers()).unwrap_or_default();
        self.linger(&peers, Core::linger_over_all);
        let _ = self.with_flush(Core::bid_farewell);
        let deadline = Instant::now() + FAREWELL_PATIENCE;
        while self
            .with_attention(|core| core.io.frames.has_sends())
            .unwrap_or(false)
            && Instant::now() < deadline
        {
            std::thread::sleep(LINGER_PAUSE);
        }
        self.abandon();
    }

    /// Closes everything without a word to the peers. Later calls fail.
    pub fn abandon(&self) {
        *self.state.lock() = None;
    }
}

impl State {
    #[cold]
    fn do_chores(&mut self) -> bool {
        let rails = &mut self.core.io;
        rails
            .ports
            .iter_mut()
            .for_each(|port| port.do_chores(&mut rails.events));
        let deadline = self.core.config().peer_timeout;
        if let Some((comm, cause)) = self.core.io.watch_flushes(deadline) {
            self.core.abort(comm, ofi_protocol::Error::Flush { cause });
        }
        let eventful = dispatch(&mut self.core);
        let now = Instant::now();
        if now >= self.next_tick {
            // Ticks keep pace with the clock, but those missed while stopped are not made up.
            self.next_tick = (self.next_tick + TICK).max(now + TICK / 2);
            self.core.tick();
        }
        eventful
    }
}

#[cold]
fn shut_down() -> Error {
    Error::usage(
        "the plugin has shut down: the communicator is finalized, or the process is exiting",
    )
}
