//! Which NICs form one device.

use std::collections::BTreeMap;

use ofi_settings::MAX_RAILS;

use crate::pci::Function;

/// A NIC of the node, whether or not this process can use it.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub function: &'a Function,
    /// Its position in the provider's list, if it is there.
    pub nic: Option<usize>,
}

/// Each GPU claims the NICs closest to it, and NICs with the same claimants are divided among
/// them. Groups come in address order.
pub fn group<'a>(slots: &[Slot<'a>], gpus: &[&Function]) -> Vec<Vec<Slot<'a>>> {
    let reach: Vec<_> = (gpus.iter())
        .map(|gpu| {
            slots
                .iter()
                .filter_map(|slot| gpu.closeness(slot.function))
                .max()
        })
        .collect();
    let mut pools = BTreeMap::<_, Vec<_>>::new();
    for &slot in slots {
        let claim = |gpu: usize| {
            gpus[gpu]
                .closeness(slot.function)
                .filter(|&c| Some(c) == reach[gpu])
        };
        let closest = (0..gpus.len()).filter_map(claim).max();
        let claimants: Vec<_> = (0..gpus.len())
            .filter(|&gpu| closest.is_some() && claim(gpu) == closest)
            .collect();
        pools
            .entry((claimants, slot.function.model))
            .or_default()
            .push(slot);
    }
    let mut groups: Vec<_> = pools
        .into_iter()
        .flat_map(|((claimants, _), pool)| divide(pool, claimants.len()))
        .collect();
    groups.sort_by_key(|group| group[0].function.id);
    groups
}

/// Unclaimed NICs stay single.
fn divide(pool: Vec<Slot<'_>>, gpus: usize) -> Vec<Vec<Slot<'_>>> {
    let nics = pool.len();
    let groups = match gpus {
        0 => nics,
        _ => gpus.clamp(nics.div_ceil(MAX_RAILS), nics),
    };
    let pool = alternate(pool);
    let start = |group: usize| (group * nics).div_ceil(groups);
    (0..groups)
        .map(|group| pool[start(group)..start(group + 1)].to_vec())
        .collect()
}

/// Rail i talks to rail i, and EFA does best between functions with the same index on their cards.
/// Addresses do not follow that index, so the indices take turns, each in address order.
fn alternate(pool: Vec<Slot<'_>>) -> Vec<Slot<'_>> {
    let mut turns = BTreeMap::<u8, usize>::new();
    let mut ordered = BTreeMap::new();
    for slot in pool {
        let index = slot.function.index_on_card();
        let turn = turns.entry(index).or_default();
        ordered.insert((*turn, index), slot);
        *turn += 1;
    }
    ordered.into_values().collect()
}
