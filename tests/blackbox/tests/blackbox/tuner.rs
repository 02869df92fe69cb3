//! The tuner, called as NCCL 2.28 calls it.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_net_host::sys::tuner::*;
use nccl_net_host::{Context, InitOptions, NcclResult};
use ofi_blackbox::*;

scenarios! {
    plain_tcp: [
        channels_grow_with_size,
        ll_is_left_to_small_messages,
        the_only_choice_is_never_taken_away,
        other_communicators_are_left_alone,
        only_a_tuned_nccl_is_told_a_higher_speed,
    ],
    strict_sample: [other_providers_are_left_alone],
}

const COMM_ID: u64 = 0x1234_5678_9abc;
/// Seven algorithms, each with LL, LL128 and Simple.
type Costs = [[f32; 3]; 7];
const ALL: Costs = favouring(ALGO_RING);

/// LL is the cheapest in that algorithm, and Simple in another.
const fn favouring(algorithm: usize) -> Costs {
    let mut costs = [[2.0, IGNORE, 3.0]; 7];
    costs[algorithm] = [1.0, IGNORE, 9.0];
    costs
}

fn communicator(rank: &Rank) -> Context {
    let options = InitOptions {
        comm_id: COMM_ID,
        ..InitOptions::default()
    };
    rank.load(None).init_with(options).unwrap()
}

struct Ask {
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    function: Function,
    costs: Costs,
}

const PAIR: Ask = Ask {
    comm_id: COMM_ID,
    ranks: 2,
    nodes: 2,
    function: ALL_REDUCE,
    costs: ALL,
};

impl Ask {
    /// The algorithm and the protocol that NCCL would take.
    fn choice(&self, bytes: usize) -> (usize, usize) {
        let costs = self.tune(bytes).0;
        let allowed = costs
            .as_flattened()
            .iter()
            .enumerate()
            .filter(|(_, cost)| **cost >= 0.0);
        let (cheapest, _) = allowed.min_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap();
        (cheapest / 3, cheapest % 3)
    }

    /// The costs afterwards, and the limit on channels or zero.
    fn tune(&self, bytes: usize) -> (Costs, c_int) {
        let (mut context, mut costs, mut channels) = (null_mut(), self.costs, 0);
        // SAFETY: the symbol is this table, and each call gets what NCCL's header promises.
        let results = unsafe {
            let library = libloading::Library::new(library()).unwrap();
            let tuner: &TunerV5 = *library.get(b"ncclTunerPlugin_v5").unwrap();
            let (id, table, none) = (self.comm_id, costs.as_mut_ptr().cast(), null_mut());
            [
                (tuner.init)(&mut context, id, self.ranks, self.nodes, None, none, none),
                (tuner.get_coll_info)(
                    context,
                    self.function,
                    bytes,
                    1,
                    table,
                    7,
                    3,
                    0,
                    &mut channels,
                ),
                (tuner.finalize)(context),
            ]
        };
        assert_eq!(results, [NcclResult::SUCCESS; 3]);
        (costs, channels)
    }
}

fn channels_grow_with_size(job: &Job) {
    job.run(|rank| {
        let _context = communicator(rank);
        let sizes = [0, 8, 64 * KIB, 256 * KIB, MIB, 64 * MIB, usize::MAX];
        assert_eq!(sizes.map(|size| PAIR.tune(size).1), [1, 1, 1, 2, 4, 0, 0]);
        // NCCL would use more channels than it has for grouped broadcasts, which it asks about like this.
        let gather = Ask {
            function: ALL_GATHER,
            ..PAIR
        };
        assert_eq!(sizes.map(|size| gather.tune(size).1), [1, 1, 1, 0, 0, 0, 0]);
    });
}

fn ll_is_left_to_small_messages(job: &Job) {
    job.run(|rank| {
        let _context = communicator(rank);
        assert_eq!(PAIR.choice(32 * KIB), (ALGO_RING, PROTO_LL));
        assert_eq!(PAIR.choice(64 * KIB), (ALGO_RING, PROTO_SIMPLE));
        // A ring's messages shrink with more ranks, but those of a tree or a broadcast do not.
        let many = Ask {
            ranks: 64,
            nodes: 8,
            ..PAIR
        };
        let tree = Ask {
            costs: favouring(ALGO_TREE),
            ..many
        };
        let broadcast = Ask {
            function: BROADCAST,
            ..many
        };
        assert_eq!(many.choice(MIB), (ALGO_RING, PROTO_LL));
        assert_eq!(tree.choice(MIB), (ALGO_TREE, PROTO_SIMPLE));
        assert_eq!(broadcast.choice(MIB), (ALGO_RING, PROTO_SIMPLE));
    });
}

/// NCCL fails a collective for which every cost is ruled out. For fp8 it scales even those that are.
fn the_only_choice_is_never_taken_away(job: &Job) {
    job.run(|rank| {
        let _context = communicator(rank);
        for (choice, ruled_out) in (0..7 * 3).flat_map(|it| [(it, IGNORE), (it, IGNORE * 1024.0)]) {
            let mut costs = [[ruled_out; 3]; 7];
            costs[choice / 3][choice % 3] = 1.0;
            for size in [8, 64 * KIB, 64 * MIB] {
                assert_eq!(Ask { costs, ..PAIR }.tune(size).0, costs);
            }
        }
    });
}

fn other_communicators_are_left_alone(job: &Job) {
    job.run(|rank| {
        let [first, second] = [(); 2].map(|()| communicator(rank));
        for ask in [Ask { nodes: 1, ..PAIR }, Ask { comm_id: 5, ..PAIR }] {
            assert_eq!(ask.tune(MIB), (ALL, 0));
        }
        // Two ranks in one process share an id.
        first.finalize().unwrap();
        assert_ne!(PAIR.tune(MIB), (ALL, 0));
        second.finalize().unwrap();
        assert_eq!(PAIR.tune(MIB), (ALL, 0));
    });
}

fn other_providers_are_left_alone(job: &Job) {
    job.run(|rank| {
        let _context = communicator(rank);
        assert_eq!(PAIR.tune(MIB), (ALL, 0));
    });
}

/// Loopback reports no speed.
fn only_a_tuned_nccl_is_told_a_higher_speed(job: &Job) {
    fn speed(rank: &Rank, version: u32) -> c_int {
        let context = rank.load(Some(version)).init().unwrap();
        context.properties(0).unwrap().speed
    }
    job.run(|rank| assert_eq!(speed(rank, 10), 10_000));
    job.run(|rank| assert_eq!(speed(rank, 11), 39_000));
}
