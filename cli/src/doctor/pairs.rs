//! Checks every rail between every two hosts.
//!
//! The plugin would hide a bad rail by using the others, so each rail gets a probe that is given
//! nothing else. A host talks to one peer on one rail at a time, and all hosts keep in step.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result, bail};
use nccl_net_host::rendezvous::Rendezvous;
use ofi_topology::Interface;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::environment::Environment;
use super::exchange::Pace;
use super::links::{End, Link};
use super::loading::Loaded;
use super::probe::{PATIENCE, Probe};
use super::survey::{Rail, Survey};
use super::{Host, read_trimmed};
use crate::launcher::Placement;

pub struct Group {
    ranks: Rendezvous,
    /// The first rank of each host, which alone examines it.
    leaders: Vec<usize>,
    pace: Pace,
}

impl Group {
    pub fn meet(placement: &Placement, environment: &Environment, pace: Pace) -> Result<Self> {
        let mut group = Self {
            ranks: placement.meet(2 * PATIENCE + pace.limit())?,
            leaders: Vec::new(),
            pace,
        };
        // NCCL tells hosts apart by these.
        let boot = read_trimmed("/proc/sys/kernel/random/boot_id");
        let identities = group.gather(&(environment.host_name(), boot))?;
        let is_first = |&rank: &usize| !identities[..rank].contains(&identities[rank]);
        group.leaders = (0..identities.len()).filter(is_first).collect();
        Ok(group)
    }

    pub fn examines(&self) -> bool {
        self.own_host().is_some()
    }

    fn own_host(&self) -> Option<usize> {
        self.leaders.binary_search(&self.ranks.rank()).ok()
    }

    /// What each host's leader passed, in the order of the hosts.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, own: Option<T>) -> Result<Vec<T>> {
        Ok(self.gather(&own)?.into_iter().flatten().collect())
    }

    fn gather<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        let all = self.ranks.all_gather(&serde_json::to_vec(own)?)?;
        let parse = |bytes: &Vec<u8>| serde_json::from_slice(bytes);
        let parsed: Result<_, _> = all.iter().map(parse).collect();
        parsed.context("the ranks run different releases of ofi-nccl")
    }

    pub fn part(mut self) -> Result<()> {
        Ok(self.ranks.barrier()?)
    }

    pub(super) fn check_links(
        &mut self,
        hosts: &[Host],
        environment: &Environment,
    ) -> Result<Vec<Link>> {
        let own = self.own_host();
        let mut probes = own
            .and_then(|own| hosts[own].running())
            .map(|survey| Probes {
                environment,
                survey,
                started: BTreeMap::new(),
            });
        let (mut links, rounds) = (Vec::new(), rounds(hosts.len()));
        for round in 0..rounds {
            if self.ranks.rank() == 0 {
                eprintln!("[{}/{rounds}] checking links", round + 1);
            }
            let plan = self.plan(hosts, round)?;
            let steps = self.gather(&plan.len())?.into_iter().max();
            for step in 0..steps.unwrap_or(0) {
                links.extend(self.check(probes.as_mut().zip(plan.get(step)))?);
            }
        }
        Ok(self.gather(&links)?.into_iter().flatten().collect())
    }

    /// The links into this host in `round`. The first of two hosts pairs their rails.
    fn plan(&mut self, hosts: &[Host], round: usize) -> Result<Vec<(End, End)>> {
        let own = self.own_host();
        let pair = own.and_then(|own| Some((own, partner(own, round, hosts.len())?)));
        let proposal = pair
            .filter(|(own, peer)| own < peer)
            .and_then(|(own, peer)| {
                Some(pair_rails(hosts[own].running()?, hosts[peer].running()?))
            });
        let mut proposals = self.gather(&proposal.unwrap_or_default())?;
        let Some((own, peer)) = pair else {
            return Ok(Vec::new());
        };
        let agreed = proposals.swap_remove(self.leaders[own.min(peer)]);
        let ends = |(first, second)| {
            let (ours, theirs) = if own < peer {
                (first, second)
            } else {
                (second, first)
            };
            (
                End {
                    host: peer,
                    nic: theirs,
                },
                End {
                    host: own,
                    nic: ours,
                },
            )
        };
        Ok(agreed.into_iter().map(ends).collect())
    }

    /// One step, which ranks with no `task` only wait through.
    fn check(&mut self, task: Option<(&mut Probes, &(End, End))>) -> Result<Option<Link>> {
        let Some((probes, (from, to))) = task else {
            self.gather(&None::<Vec<u8>>)?;
            return Ok(None);
        };
        let listening = probes.listen(&to.nic);
        let mut handles =
            self.gather(&listening.as_ref().ok().map(|(_, handle)| handle.clone()))?;
        let peer = handles.swap_remove(self.leaders[from.host]);
        let outcome = listening.and_then(|(probe, _)| {
            probe.exchange(peer.context("the peer cannot open its NIC")?, self.pace)
        });
        if outcome.is_err() {
            // Whatever it still holds must not count against the next link.
            probes.started.remove(&probes.rail_of(&to.nic));
        }
        Ok(Some(Link {
            from: from.clone(),
            to: to.clone(),
            failure: outcome.as_ref().err().map(|error| format!("{error:#}")),
            bytes_per_second: outcome.ok(),
        }))
    }
}

/// This host's probes. The Nth has the Nth rail of every device.
struct Probes<'a> {
    environment: &'a Environment,
    survey: &'a Survey,
    started: BTreeMap<usize, Loaded>,
}

impl Probes<'_> {
    fn rail_of(&self, nic: &str) -> usize {
        let position = |rails: &[Rail]| rails.iter().position(|rail| rail.nic == nic);
        let mut devices = self.survey.devices.iter();
        devices
            .find_map(|device| position(&device.rails))
            .unwrap_or(0)
    }

    fn listen(&mut self, nic: &str) -> Result<(&mut Probe, Vec<u8>)> {
        let rail = self.rail_of(nic);
        let Loaded { probe, survey } = match self.started.entry(rail) {
            Entry::Occupied(started) => started.into_mut(),
            Entry::Vacant(slot) => {
                let only = only_rail(self.survey, rail);
                slot.insert(Probe::load(self.environment, &self.survey.path, &only)?)
            }
        };
        if let Some(failure) = &survey.failure {
            bail!("the plugin does not start on {nic} alone: {failure}");
        }
        let device = survey.devices.iter().position(|device| device.name == nic);
        let handle = probe.listen(device.with_context(|| format!("{nic} makes no device"))?)?;
        Ok((probe, handle))
    }
}

fn only_rail(survey: &Survey, rail: usize) -> [(&'static str, String); 3] {
    let nics = survey
        .devices
        .iter()
        .filter_map(|device| device.rails.get(rail));
    let nics = nics.map(|rail| &*rail.nic).collect::<Vec<_>>().join(",");
    [
        match &*survey.provider {
            "tcp" => ("NCCL_SOCKET_IFNAME", format!("={nics}")),
            _ => ("OFI_NCCL_NICS", nics),
        },
        ("OFI_NCCL_FORCE_NUM_RAILS", "0".into()),
        ("OFI_NCCL_NIC_DUP_CONNS", "1".into()),
    ]
}

/// Our NICs with the peer's that the plugin would send to: by subnet on tcp, and else by position.
fn pair_rails(ours: &Survey, theirs: &Survey) -> Vec<(String, String)> {
    let interface = |rail: &Rail| {
        rail.address.map(|(ip, prefix_len)| Interface {
            name: rail.nic.clone(),
            ip,
            prefix_len,
            speed_mbps: None,
            offered: 0,
        })
    };
    let mut pairs = Vec::new();
    for (ours, theirs) in ours.devices.iter().zip(&theirs.devices) {
        let [local, remote] =
            [ours, theirs].map(|device| Vec::from_iter(device.rails.iter().filter_map(interface)));
        let matched: Vec<_> = if local.is_empty() || remote.is_empty() {
            let both = ours.rails.iter().zip(&theirs.rails);
            both.map(|(a, b)| (a.nic.clone(), b.nic.clone())).collect()
        } else {
            let ips: Vec<_> = remote.iter().map(|interface| interface.ip).collect();
            let both = ofi_topology::pair(&local, &ips).into_iter().zip(&remote);
            both.filter_map(|(a, b)| Some((local[a?].name.clone(), b.name.clone())))
                .collect()
        };
        for pair in matched {
            if !pairs.contains(&pair) {
                pairs.push(pair);
            }
        }
    }
    pairs
}

fn rounds(hosts: usize) -> usize {
    if hosts < 2 { 0 } else { (hosts - 1) | 1 }
}

/// A round robin: each host meets each other in exactly one of the rounds.
fn partner(host: usize, round: usize, hosts: usize) -> Option<usize> {
    let circle = rounds(hosts);
    let opposite = |host| (round + circle - host) % circle;
    // With an even number of hosts, the last one takes whoever would sit out.
    let partner = match host {
        _ if host == circle => (0..circle).find(|&other| opposite(other) == other)?,
        _ if opposite(host) == host => circle,
        _ => opposite(host),
    };
    (partner < hosts).then_some(partner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_two_hosts_meet_once() {
        for hosts in 1..=17 {
            for host in 0..hosts {
                let mut met = Vec::new();
                for round in 0..rounds(hosts) {
                    let peer = partner(host, round, hosts);
                    assert!(peer.is_none_or(|peer| partner(peer, round, hosts) == Some(host)));
                    met.extend(peer);
                }
                met.sort();
                assert_eq!(met, Vec::from_iter((0..hosts).filter(|&peer| peer != host)));
            }
        }
    }
}
