//! Ranks put, get and signal at random, over links and streams that are late at random.

mod machine;

use std::collections::VecDeque;

use machine::{Gpu, Machine, Shared, Wire, Wires};
use ofi_onesided::order::*;
use ofi_transport::Error;

const RANKS: usize = 3;
/// For each pair of ranks. It is well over `IN_FLIGHT`.
const OPERATIONS: usize = 40;
/// Each operation has a cell of its own at both ends. `LONGEST` splits most into pieces.
const CELL: usize = 48;
const LONGEST: u64 = 20;
/// A window has signals, then cells to read, cells for puts and cells for gets.
const SIGNALS: usize = 8 * RANKS;
const AREA: usize = RANKS * OPERATIONS * CELL;
const WINDOW: usize = SIGNALS + 3 * AREA;

#[derive(Clone, Copy)]
struct Operation {
    from: Spot,
    to: Spot,
    len: usize,
    is_get: bool,
    /// The window whose word it increments.
    signal: Option<u32>,
}

struct Rank {
    gpu: Gpu,
    pool: Pool,
    windows: Windows,
    peers: Vec<Peer<Wires>>,
}

#[derive(Default)]
struct Pair {
    made: Vec<Operation>,
    unfinished: VecDeque<(Operation, Milestone)>,
}

struct World {
    ranks: Vec<Rank>,
    wires: Vec<Shared<Wire>>,
    /// Like `wires`, by origin and then target.
    pairs: Vec<Pair>,
    slots: usize,
}

impl World {
    /// Window 0 is on the host, and window 1 on the GPU.
    fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let (slots, gpu) = (
            fastrand::usize(2..7),
            [Access::Staged, Access::Direct][seed as usize % 2],
        );
        let base = slots * SLOT_SIZE;
        let machine = |_| {
            let mut machine = Machine::default();
            (machine.memory, machine.gpu_from) = (vec![0; base + 2 * WINDOW], base + WINDOW);
            for start in [base, base + WINDOW] {
                machine.memory[start + SIGNALS..][..AREA].fill_with(|| fastrand::u8(1..));
            }
            Shared::new(machine.into())
        };
        let machines: Vec<_> = (0..RANKS).map(machine).collect();
        let wire = |index| {
            let mut wire = Wire::default();
            wire.ends = [index / RANKS, index % RANKS].map(|rank: usize| machines[rank].clone());
            Shared::new(wire.into())
        };
        let wires: Vec<_> = (0..RANKS * RANKS).map(wire).collect();
        let peer = |me: usize, other: usize| {
            let [out, back] =
                [me * RANKS + other, other * RANKS + me].map(|index| wires[index].clone());
            let mut peer = Peer::new(other, Wires { out, back });
            let offer = Some(Offer {
                len: WINDOW as u64,
                longest: LONGEST,
            });
            (0..2).for_each(|id| peer.tell(Note::Window { id, offer }));
            peer
        };
        let window = |id: u32, access| {
            (
                id,
                Window {
                    address: base + id as usize * WINDOW,
                    len: WINDOW,
                    access,
                },
            )
        };
        let rank = |me: usize| Rank {
            gpu: Gpu(machines[me].clone()),
            pool: Pool::new(slots),
            windows: Windows([window(0, Access::Host), window(1, gpu)].into()),
            peers: (0..RANKS).map(|other| peer(me, other)).collect(),
        };
        let ranks = (0..RANKS).map(rank).collect();
        let pairs = wires.iter().map(|_| Pair::default()).collect();
        Self {
            ranks,
            wires,
            pairs,
            slots,
        }
    }

    fn address(&self, spot: Spot) -> usize {
        self.slots * SLOT_SIZE + spot.window as usize * WINDOW + spot.offset as usize
    }

    fn assert_arrived(&self, origin: usize, target: usize, operation: &Operation) {
        let [from, to] = if operation.is_get {
            [target, origin]
        } else {
            [origin, target]
        };
        let [from, to] = [from, to].map(|rank| self.ranks[rank].gpu.0.borrow());
        assert_eq!(
            to.memory[self.address(operation.to)..][..operation.len],
            from.memory[self.address(operation.from)..][..operation.len]
        );
    }

    /// Asserts that each signal seen covers all earlier puts. Returns whether all have been seen.
    fn check_signals(&self, origin: usize, target: usize) -> bool {
        let made = &self.pairs[origin * RANKS + target].made;
        let check = |window| {
            let word = self.address(Spot {
                window,
                offset: 8 * origin as u64,
            });
            let seen = self.ranks[target].gpu.0.borrow().word(word) as usize;
            let signalling: Vec<_> = (0..made.len())
                .filter(|&index| made[index].signal == Some(window))
                .collect();
            assert!(seen <= signalling.len(), "a signal was applied twice");
            let covered = signalling[..seen].last().map_or(0, |last| last + 1);
            let puts = made[..covered].iter().filter(|operation| !operation.is_get);
            puts.for_each(|put| self.assert_arrived(origin, target, put));
            seen == signalling.len()
        };
        check(0) & check(1)
    }

    fn make_operation(&mut self, origin: usize, target: usize) {
        let (pair, rank) = (
            &mut self.pairs[origin * RANKS + target],
            &mut self.ranks[origin],
        );
        let peer = &mut rank.peers[target];
        if pair.made.len() == OPERATIONS || !peer.has_window(1).unwrap_or(false) {
            return;
        }
        let is_get = fastrand::u8(..4) == 0;
        let cell = |area: usize, rank: usize| Spot {
            window: fastrand::u32(..2),
            offset: (SIGNALS + area * AREA + (rank * OPERATIONS + pair.made.len()) * CELL) as u64,
        };
        let (from, len) = (cell(0, target), fastrand::usize(..=CELL));
        let to = if is_get {
            cell(2, target)
        } else {
            cell(1, origin)
        };
        let signal = (!is_get && fastrand::bool()).then(|| fastrand::u32(..2));
        let at = |window| Spot {
            window,
            offset: 8 * origin as u64,
        };
        let started = if is_get {
            peer.get(from, to, len as u64, &rank.windows)
        } else {
            let signal = signal.map(|window| Signal {
                at: at(window),
                value: 1,
            });
            peer.put(from, to, len as u64, signal, &rank.windows)
        };
        if let Ok(milestone) = started {
            let operation = Operation {
                from,
                to,
                len,
                is_get,
                signal,
            };
            pair.made.push(operation);
            pair.unfinished.push_back((operation, milestone));
        }
    }

    fn step(&mut self) {
        let index = fastrand::usize(..RANKS * RANKS);
        let (origin, target) = (index / RANKS, index % RANKS);
        let Rank {
            gpu,
            pool,
            windows,
            peers,
        } = &mut self.ranks[origin];
        match fastrand::u8(..8) {
            0 => self.make_operation(origin, target),
            1 | 2 => self.wires[index].borrow_mut().step(),
            3..6 => {
                gpu.0.borrow_mut().step();
                self.check_signals(target, origin);
            }
            _ => {
                pool.reclaim(gpu).unwrap();
                peers[target].progress(&mut Local {
                    windows,
                    pool,
                    device: gpu,
                });
                self.check_signals(target, origin);
            }
        }
        while let Some(&(operation, milestone)) = self.pairs[index].unfinished.front() {
            match self.ranks[origin].peers[target].has_reached(milestone) {
                Ok(false) => break,
                Ok(true) => self.assert_arrived(origin, target, &operation),
                Err(_) => {}
            }
            self.pairs[index].unfinished.pop_front();
        }
    }

    /// Runs until every pair has finished or failed, and every slot is back.
    fn finish(&mut self) {
        for _ in 0..1000 {
            (0..500).for_each(|_| self.step());
            let over = |(index, pair): (usize, &Pair)| {
                let peer = &self.ranks[index / RANKS].peers[index % RANKS];
                pair.unfinished.is_empty()
                    && (pair.made.len() == OPERATIONS || peer.failure().is_some())
            };
            if self.pairs.iter().enumerate().all(over)
                && self
                    .ranks
                    .iter()
                    .all(|rank| rank.pool.free_slots() == self.slots)
            {
                return assert!(self.ranks.iter().all(|rank| rank.gpu.0.borrow().is_still()));
            }
        }
        panic!("a deadlock");
    }

    fn failures(&self) -> Vec<(usize, usize)> {
        let pairs = (0..RANKS * RANKS).map(|index| (index / RANKS, index % RANKS));
        pairs
            .filter(|&(origin, target)| self.ranks[origin].peers[target].failure().is_some())
            .collect()
    }
}

#[test]
fn signals_come_once_and_after_their_data() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        world.finish();
        assert_eq!(world.failures(), []);
        assert!((0..RANKS * RANKS).all(|index| world.check_signals(index / RANKS, index % RANKS)));
    }
}

#[test]
fn an_abort_fails_one_pair_and_gives_its_slots_back() {
    for seed in 0..60 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..fastrand::usize(..4000)).for_each(|_| world.step());
        let rank = &mut world.ranks[0];
        rank.peers[1].end(Error::argument("an abort"), &mut rank.pool);
        world.finish();
        assert_eq!(world.failures(), [(0, 1), (1, 0)]);
    }
}

#[test]
fn a_peer_that_breaks_the_rules_is_failed() {
    let to = Spot {
        window: 0,
        offset: WINDOW as u64 - 4,
    };
    let put = |to, len, signal| Note::Transfer(Transfer::Put { to, len, signal }).encode(0);
    for (words, cause) in [
        (put(to, 8, None), "outside a window"),
        (
            put(
                Spot {
                    window: 2,
                    offset: 0,
                },
                8,
                None,
            ),
            "not registered",
        ),
        (
            put(
                to,
                0,
                Some(Signal {
                    at: Spot {
                        window: 0,
                        offset: 4,
                    },
                    value: 1,
                }),
            ),
            "aligned",
        ),
        (Note::Applied.encode(1 << 20), "never made"),
        ([99; 8], "unknown note"),
    ] {
        let mut world = World::new(0);
        while !world.ranks[1].peers[0].link().unwrap().tell(words).unwrap() {}
        world.finish();
        let failure = world.ranks[0].peers[1].failure().unwrap().to_string();
        assert!(
            failure.contains("rank 1") && failure.contains(cause),
            "{failure}"
        );
    }
}
