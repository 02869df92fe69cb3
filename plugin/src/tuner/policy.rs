//! What NCCL's cost model leaves out on tcp: each message, and each byte, costs CPU time.
//!
//! NCCL's choice of algorithm always stands. It decides which connections are made, and ranks that
//! differ in provider or wire version must make the same ones in order to refuse each other.

use nccl_net_sys::tuner::*;

/// LL sends each byte twice. Past this size of message, that costs more than Simple's extra steps.
const LARGEST_LL_MESSAGE: usize = 16 << 10;
/// Each channel adds its own messages: a node's share must reach these sizes to pay for more than
/// this many.
const CHANNELS_BELOW: [(usize, usize); 3] = [(128 << 10, 1), (256 << 10, 2), (8 << 20, 4)];

pub struct Job {
    pub ranks: usize,
    pub nodes: usize,
}

impl Job {
    /// Makes Simple the cheapest where LL is, but would be slow. `costs` has a row of `protocols`
    /// entries for each algorithm, and a negative one may not be chosen.
    pub fn avoid_slow_ll(
        &self,
        function: Function,
        bytes: usize,
        costs: &mut [f32],
        protocols: usize,
    ) {
        let allowed = costs.iter().enumerate().filter(|(_, cost)| **cost >= 0.0);
        let Some((cheapest, _)) = allowed.min_by(|(_, a), (_, b)| a.total_cmp(b)) else {
            return;
        };
        let (algorithm, protocol) = (cheapest / protocols, cheapest % protocols);
        let is_shared_out = matches!(function, ALL_GATHER | REDUCE_SCATTER | ALL_REDUCE);
        let message = match algorithm {
            ALGO_RING if is_shared_out => bytes / self.ranks,
            _ => bytes,
        };
        let simple = algorithm * protocols + PROTO_SIMPLE;
        if protocol == PROTO_LL && message > LARGEST_LL_MESSAGE && costs[simple] >= 0.0 {
            costs[simple] = std::mem::replace(&mut costs[cheapest], IGNORE);
        }
    }

    /// The most channels that are worth using, unless that is all.
    pub fn channels(&self, function: Function, bytes: usize) -> Option<usize> {
        let share = bytes / self.nodes;
        let &(_, channels) = CHANNELS_BELOW.iter().find(|&&(below, _)| share < below)?;
        // From 2.29 NCCL asks about grouped broadcasts as an all-gather, and uses the answer even
        // where the communicator has fewer channels. It always has one.
        (function != ALL_GATHER || channels == 1).then_some(channels)
    }
}
