//! A device as NCCL sees it.

use std::{collections::BTreeSet, hash::Hash, path::PathBuf};

use ofi_settings::{MAX_RAILS, Settings};

use crate::{Nic, Platform, stable_hash, sysfs};

/// What NCCL assumes of a NIC that reports no speed.
const UNKNOWN_SPEED_MBPS: u32 = 10_000;
/// NCCL's topology holds 256 nodes in all, and needs the rest for GPUs, links and switches.
const MAX_COPIES_IN_ALL: usize = 64;

#[derive(Debug, Clone, PartialEq)]
pub struct Device {
    /// Unique on the host.
    pub name: String,
    /// One to eight positions in the list of NICs. Forced rails repeat a NIC.
    pub rails: Vec<usize>,
    /// The first rail's directory in sysfs.
    pub pci_path: Option<PathBuf>,
    /// The same in every process of the host, and different between hosts. Devices with equal
    /// GUIDs share their bandwidth.
    pub guid: u64,
    /// At most `i32::MAX`.
    pub speed_mbps: u32,
    pub latency_us: f32,
    /// The same for matching devices of like hosts, whatever part of them a container sees.
    pub rail_id: Option<i16>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "OFI_NCCL_NIC_DUP_CONNS={copies} would make {} devices; at most {MAX_COPIES_IN_ALL} are allowed",
    .copies * .devices
)]
pub struct TooManyDevices {
    copies: usize,
    devices: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MergeError {
    #[error("no devices were given to merge")]
    Empty,
    #[error("there is no device {0} to merge")]
    NoSuchDevice(usize),
    #[error("{0} and {1} use the same NIC, so they are not merged")]
    SameNic(String, String),
    #[error("the merged device would have {0} rails; at most {MAX_RAILS} are allowed")]
    TooManyRails(usize),
}

impl Device {
    /// A device with no place on the PCI bus. `members` is not empty.
    pub(crate) fn new(
        members: &[usize],
        nics: &[Nic],
        platform: &Platform,
        settings: &Settings,
    ) -> Self {
        let count = match settings.force_num_rails {
            0 => members.len(),
            forced => forced,
        };
        let speeds = members.iter().take(count).map(|&nic| {
            let reported = nics[nic].speed_mbps.filter(|&speed| speed > 0);
            platform
                .nic_speed_mbps
                .or(reported)
                .unwrap_or(UNKNOWN_SPEED_MBPS)
        });
        let name = nics[members[0]].name.clone();
        Self {
            guid: guid(&name),
            name,
            rails: members.iter().copied().cycle().take(count).collect(),
            pci_path: None,
            speed_mbps: settings.net_speed.unwrap_or_else(|| total_speed(speeds)),
            latency_us: settings.net_latency.unwrap_or(platform.latency_us),
            rail_id: None,
        }
    }

    pub(crate) fn nics(&self) -> BTreeSet<usize> {
        self.rails.iter().copied().collect()
    }
}

/// The boot id tells hosts apart, as it must where NVLink joins several into one topology.
pub(crate) fn guid(identity: impl Hash) -> u64 {
    stable_hash((
        sysfs::read("/proc/sys/kernel/random".as_ref(), "boot_id"),
        identity,
    ))
}

fn total_speed(speeds: impl Iterator<Item = u32>) -> u32 {
    speeds.fold(0, u32::saturating_add).min(i32::MAX as u32)
}

/// Applies `NIC_DUP_CONNS`. NCCL uses all the copies only if it takes them for separate NICs, so
/// they get names and GUIDs of their own and no PCI link to share.
pub(crate) fn duplicate(
    devices: Vec<Device>,
    platform: &Platform,
    settings: &Settings,
) -> Result<Vec<Device>, TooManyDevices> {
    let copies = settings.nic_dup_conns.unwrap_or(platform.dup_conns);
    if copies <= 1 {
        return Ok(devices);
    }
    if copies * devices.len() > MAX_COPIES_IN_ALL {
        return Err(TooManyDevices {
            copies,
            devices: devices.len(),
        });
    }
    let copy = |device: &Device, number| {
        let name = format!("{}-{number}", device.name);
        Device {
            guid: guid(&name),
            name,
            pci_path: None,
            rail_id: None,
            ..device.clone()
        }
    };
    Ok((0..copies)
        .flat_map(|n| devices.iter().map(move |device| copy(device, n)))
        .collect())
}

/// The device that NCCL's `makeVDevice` asks for. NCCL finds its place in the topology itself.
pub fn merge(devices: &[Device], members: &[usize]) -> Result<Device, MergeError> {
    let mut parts = members
        .iter()
        .map(|&n| devices.get(n).ok_or(MergeError::NoSuchDevice(n)));
    let mut merged = parts.next().ok_or(MergeError::Empty)??.clone();
    for part in parts {
        let part = part?;
        if !merged.nics().is_disjoint(&part.nics()) {
            return Err(MergeError::SameNic(merged.name, part.name.clone()));
        }
        merged.name = format!("{}+{}", merged.name, part.name);
        merged.rails.extend(&part.rails);
        merged.speed_mbps = total_speed([merged.speed_mbps, part.speed_mbps].into_iter());
        merged.latency_us = merged.latency_us.max(part.latency_us);
        merged.rail_id = merged.rail_id.filter(|&id| part.rail_id == Some(id));
    }
    match merged.rails.len() {
        rails if rails > MAX_RAILS => Err(MergeError::TooManyRails(rails)),
        _ => Ok(merged),
    }
}
