//! `ncclTunerPlugin_v5`, which NCCL uses unless it is given another tuner. It acts only on tcp.
//!
//! Ranks that decide differently hang. So the choice depends on nothing but the collective and the
//! provider, and a change to `policy` needs a new wire version.

mod policy;

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nccl_net_sys::NcclResult;
use nccl_net_sys::log::Logger;
use nccl_net_sys::slot::{Out, Ptr};
use nccl_net_sys::tuner::{Function, TunerV5};

use self::policy::Job;
use crate::boundary::{give, guard, guard_making, guard_releasing, take_back};

#[unsafe(no_mangle)]
pub static ncclTunerPlugin_v5: TunerV5 = TunerV5 {
    name: c"ofi-nccl".as_ptr(),
    init,
    get_coll_info,
    finalize,
};

/// Marks a communicator as one that runs on our tcp, for as long as it lives. NCCL also calls the
/// tuner for those that use another network.
pub struct OnTcp {
    comm_id: u64,
}

/// Ranks that share a process share their id too.
fn on_tcp() -> MutexGuard<'static, Vec<u64>> {
    static IDS: Mutex<Vec<u64>> = Mutex::new(Vec::new());
    IDS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl OnTcp {
    pub fn new(comm_id: u64) -> Self {
        on_tcp().push(comm_id);
        Self { comm_id }
    }
}

impl Drop for OnTcp {
    fn drop(&mut self) {
        let mut ids = on_tcp();
        if let Some(position) = ids.iter().position(|&id| id == self.comm_id) {
            ids.swap_remove(position);
        }
    }
}

/// The context is null where there is nothing to tune.
unsafe extern "C" fn init(
    context: Out,
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    _logger: Option<Logger>,
    _nvl_domains: Ptr,
    _constants: Ptr,
) -> NcclResult {
    let is_ours = nodes > 1 && ranks >= nodes && on_tcp().contains(&comm_id);
    let job = || Ok(is_ours.then(|| give(Box::new(Job { ranks, nodes }))));
    // SAFETY: NCCL passes somewhere to store the context.
    unsafe { guard_making("tuner init", context, job) }
}

unsafe extern "C" fn get_coll_info(
    context: Ptr,
    function: Function,
    bytes: usize,
    _pipelined_operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _registered: c_int,
    channels: *mut c_int,
) -> NcclResult {
    // SAFETY: the context came from `init`.
    let Some(job) = (unsafe { context.cast::<Job>().as_ref() }) else {
        return NcclResult::SUCCESS;
    };
    guard("getCollInfo", || {
        let (algorithms, protocols) = (algorithms as usize, protocols as usize);
        // SAFETY: the table has that many rows and columns.
        let costs = unsafe { std::slice::from_raw_parts_mut(costs, algorithms * protocols) };
        job.avoid_slow_ll(function, bytes, costs, protocols);
        if let Some(limit) = job.channels(function, bytes) {
            // SAFETY: NCCL passes somewhere to store the count.
            unsafe { channels.write(limit as c_int) };
        }
        Ok(())
    })
}

unsafe extern "C" fn finalize(context: Ptr) -> NcclResult {
    // SAFETY: the context came from `init`, and this is its last use.
    guard_releasing("tuner finalize", || unsafe { take_back::<Job>(context) })
}
