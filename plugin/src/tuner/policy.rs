//! What NCCL's cost model leaves out on tcp: each message, and each byte, costs CPU time.

use nccl_net_sys::tuner::*;

/// LL sends each byte twice. Past this size of message, that costs more than Simple's extra steps.
const LARGEST_LL_MESSAGE: usize = 8 << 10;
/// Each channel adds its own messages: a node's share must reach these sizes to pay for more than
/// this many.
const CHANNELS_BELOW: [(usize, usize); 3] = [(128 << 10, 1), (1 << 20, 2), (8 << 20, 4)];

pub struct Job {
    pub ranks: usize,
    pub nodes: usize,
}

impl Job {
    /// Rules out what is slow on tcp, and returns the most channels worth using. `costs` has a row
    /// of `protocols` entries for each algorithm.
    pub fn tune(
        &self,
        function: Function,
        bytes: usize,
        costs: &mut [f32],
        protocols: usize,
    ) -> Option<usize> {
        // An all-reduce goes round twice.
        let passes = if function == ALL_REDUCE { 2 } else { 1 };
        let is_shared_out = matches!(function, ALL_GATHER | REDUCE_SCATTER | ALL_REDUCE);
        for (algorithm, row) in costs.chunks_exact_mut(protocols).enumerate() {
            let message = match algorithm {
                ALGO_RING | ALGO_PAT if is_shared_out => bytes / self.ranks,
                _ => bytes,
            };
            // NCCL_PROTO may have left LL as the only choice.
            if message > passes * LARGEST_LL_MESSAGE && row[PROTO_SIMPLE] != IGNORE {
                row[PROTO_LL] = IGNORE;
            }
        }
        // Between two ranks a tree has as many hops as a ring, and uses one direction at a time.
        let simple = |algorithm| algorithm * protocols + PROTO_SIMPLE;
        if self.ranks == 2 && costs[simple(ALGO_RING)] != IGNORE {
            costs[simple(ALGO_TREE)] = IGNORE;
        }
        let share = (bytes / self.nodes).saturating_mul(passes);
        let step = CHANNELS_BELOW.iter().find(|&&(below, _)| share < below);
        step.map(|&(_, channels)| channels)
    }
}
