//! Decides which rails and peers are to blame.
//!
//! Latency alone would not do: the sender gives a slow rail less, so that all finish together.

use std::collections::{BTreeMap, BTreeSet};

use ofi_tracing_events::Role;

use super::summary::{BULK_BYTES, Bulk, Group, RailId, Summary};
use super::tables::{rate, size};

/// Slow is below this share of the others' median rate.
const SLOW: f64 = 0.5;
/// A link's first stripes are slow anywhere, so slowness must also cost this share of the
/// standard's busy time...
const COSTLY: f64 = 0.02;
/// ...or fall below this share of its rate, over this many stripes.
const CRAWLING: (f64, usize) = (0.1, 4);
/// Starved is below this share of the bytes that the device's other rails carried.
const STARVED: f64 = 0.1;
/// A rail or peer with fewer stripes is no standard for the others.
const ENOUGH_STRIPES: usize = 8;
/// A message this large is worth spreading, so a rail that gets none of them is being avoided.
const SPREAD_BYTES: u64 = 256 << 10;
/// The most senders named for a slow peer.
const NAMED_SENDERS: usize = 3;

#[derive(Default)]
pub struct Verdict<'a> {
    /// One sentence for each finding, the gravest first, or one that says there is none.
    pub lines: Vec<String>,
    pub rails: BTreeSet<RailId<'a>>,
    pub peers: BTreeSet<&'a str>,
}

pub fn judge<'a>(summary: &Summary<'a>) -> Verdict<'a> {
    let mut verdict = Verdict::default();
    verdict.find_failovers(summary);
    let compared_rails = verdict.compare_rails(summary);
    let compared_peers = verdict.compare_peers(summary);
    verdict.find_stalls(summary);
    if verdict.lines.is_empty() {
        verdict.lines.push(if compared_rails || compared_peers {
            "No outlier: no rail or peer stays below half the rate of the others.".to_owned()
        } else {
            format!(
                "No outlier can be named: that takes two rails or peers, and {ENOUGH_STRIPES} \
                 stripes of {} KiB or more on one of them.",
                BULK_BYTES >> 10
            )
        });
    }
    verdict
}

impl<'a> Verdict<'a> {
    pub fn blames(&self) -> bool {
        !self.rails.is_empty() || !self.peers.is_empty()
    }

    fn find_failovers(&mut self, summary: &Summary<'a>) {
        for (&rail, group) in &summary.rails {
            if let count @ 1.. = group.count(Role::Failover) {
                self.rails.insert(rail);
                self.lines.push(format!(
                    "Failed rail: {rail} was given up {}.",
                    times(count)
                ));
            }
        }
    }

    /// Each rail against the others of its host. Says whether any could be compared.
    fn compare_rails(&mut self, summary: &Summary<'a>) -> bool {
        let bulks: Vec<_> = summary
            .rails
            .iter()
            .map(|(&id, group)| (id, group.bulk()))
            .collect();
        let mut compared = false;
        let mut findings = Vec::new();
        for host in bulks.chunk_by(|a, b| a.0.host == b.0.host) {
            let standards = standards(host.iter().map(|&(_, bulk)| bulk));
            for (&(rail, bulk), standard) in host.iter().zip(standards) {
                let others = host.iter().filter(|(other, _)| *other != rail);
                compared |= standard.is_some() && bulk.stripes > 0;
                let siblings = others.filter(|(other, _)| summary.same_device(rail, *other));
                if let Some((ratio, text)) = slowness(bulk, standard) {
                    let text = format!("Slow rail: {rail} moves {text} its host's other rails.");
                    findings.push((ratio, rail, text));
                } else if let Some(text) = starvation(bulk, siblings.map(|other| other.1)) {
                    findings.push((SLOW, rail, format!("Starved rail: {rail} carried {text}.")));
                }
            }
        }
        findings.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, rail, line) in findings {
            if self.rails.insert(rail) {
                self.lines.push(line);
            }
        }
        compared
    }

    /// Each peer against the others, leaving out the rails that are blamed already.
    fn compare_peers(&mut self, summary: &Summary<'a>) -> bool {
        let sound = |lane: &&_| RailId::of(lane).is_some_and(|rail| !self.rails.contains(&rail));
        let bulk = |group: &Group<'a>| Group(group.0.iter().copied().filter(sound).collect());
        let peers = summary.peers.iter();
        let bulks: BTreeMap<_, _> = peers
            .map(|(&peer, group)| (peer, bulk(group).bulk_per_lane()))
            .collect();
        let mut compared = false;
        let mut findings = Vec::new();
        for ((&peer, bulk), standard) in bulks.iter().zip(standards(bulks.values().copied())) {
            compared |= standard.is_some() && bulk.stripes > 0;
            findings.extend(slowness(*bulk, standard).map(|(ratio, text)| (ratio, peer, text)));
        }
        findings.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, peer, text) in findings {
            let senders = senders(&summary.peers[peer]);
            self.peers.insert(peer);
            self.lines.push(format!(
                "Slow peer: traffic to {peer} from {senders} moves {text} the other peers."
            ));
        }
        compared
    }

    /// Stalls spread from their cause to everyone who waits on it, so only the most are named.
    fn find_stalls(&mut self, summary: &Summary<'a>) {
        let stalls = summary
            .peers
            .iter()
            .map(|(&peer, group)| (group.count(Role::Stall), peer));
        let total: usize = stalls.clone().map(|(count, _)| count).sum();
        if let Some((most @ 1.., peer)) = stalls.max() {
            self.peers.insert(peer);
            self.lines.push(format!(
                "Stalls: {most} of {total} were on traffic with {peer}."
            ));
        }
    }
}

/// For each of `bulks`, the one of the others with the median rate: the upper, so that of two
/// others the sound one is taken.
fn standards(bulks: impl ExactSizeIterator<Item = Bulk>) -> Vec<Option<Bulk>> {
    let count = bulks.len();
    let mut ranked: Vec<_> = bulks
        .enumerate()
        .filter(|(_, bulk)| bulk.stripes >= ENOUGH_STRIPES)
        .collect();
    ranked.sort_by_key(|(_, bulk)| bulk.rate().map(|rate| rate as u64));
    let at = |rank: usize| ranked.get(rank).map(|&(_, bulk)| bulk);
    let mut standards = vec![at(ranked.len() / 2); count];
    for (rank, &(index, _)) in ranked.iter().enumerate() {
        // Leaving this one out moves those above it down a rank.
        let middle = (ranked.len() - 1) / 2;
        standards[index] = at(middle + usize::from(rank <= middle));
    }
    standards
}

/// If `own` is slow, its share of the standard's rate, and that in words.
fn slowness(own: Bulk, standard: Option<Bulk>) -> Option<(f64, String)> {
    let standard = standard?;
    let (own_rate, standard_rate) = (own.rate()?, standard.rate()?);
    let ratio = own_rate / standard_rate;
    let costly = own.busy as f64 * (1.0 - ratio) >= COSTLY * standard.busy as f64;
    let crawling = ratio < CRAWLING.0 && own.stripes >= CRAWLING.1;
    (ratio < SLOW && (costly || crawling)).then(|| {
        let (own, standard, percent) = (rate(own_rate), rate(standard_rate), ratio * 100.0);
        (
            ratio,
            format!("{own} while busy, {percent:.1}% of the {standard} of"),
        )
    })
}

fn starvation(own: Bulk, siblings: impl Iterator<Item = Bulk>) -> Option<String> {
    let busiest = siblings.max_by_key(|bulk| bulk.bytes)?;
    let spreadable =
        busiest.stripes >= ENOUGH_STRIPES && busiest.bytes / busiest.stripes as u64 >= SPREAD_BYTES;
    (spreadable && (own.bytes as f64) < STARVED * busiest.bytes as f64).then(|| {
        format!(
            "{}, against {} on its device's busiest rail",
            size(own.bytes),
            size(busiest.bytes)
        )
    })
}

fn senders(peer: &Group) -> String {
    let sending = peer
        .0
        .iter()
        .filter(|&&lane| Group(vec![lane]).count(Role::Transfer) > 0);
    let hosts: BTreeSet<_> = sending.map(|lane| lane.route.host.as_str()).collect();
    if hosts.len() > NAMED_SENDERS {
        return format!("{} hosts", hosts.len());
    }
    Vec::from_iter(hosts).join(", ")
}

fn times(count: usize) -> String {
    match count {
        1 => "once".to_owned(),
        _ => format!("{count} times"),
    }
}
