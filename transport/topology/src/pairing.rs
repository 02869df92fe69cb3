//! Which local tcp rail reaches which rail of a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use ipnet::IpNet;

use crate::Interface;

/// For each remote rail, the local rail that should dial it, or `None` if none should.
pub fn pair(local: &[Interface], remote: &[IpAddr]) -> Vec<Option<usize>> {
    pair_with(local, remote, route_source)
}

/// [`pair`], given the source address that the kernel would use for a destination.
pub fn pair_with(
    local: &[Interface],
    remote: &[IpAddr],
    route: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Option<usize>> {
    // Hosts have addresses in common, such as a container bridge's. Unless the peer is this host,
    // dialling one of those would reach this host instead of the peer.
    let is_ours = |ip: IpAddr| ip.is_loopback() || local.iter().any(|rail| rail.ip == ip);
    let same_host = remote.iter().all(|&ip| is_ours(ip));
    let leads_to_peer = |ip| same_host || !is_ours(ip);

    let mut pairs = Pairs {
        local,
        chosen: vec![None; remote.len()],
    };
    let wanted = || {
        remote
            .iter()
            .copied()
            .enumerate()
            .filter(|&(_, ip)| leads_to_peer(ip))
    };
    for (index, ip) in wanted() {
        pairs.assign(index, |rail| {
            IpNet::new(rail.ip, rail.prefix_len).is_ok_and(|subnet| subnet.contains(&ip))
        });
    }
    let routed: Vec<_> = wanted()
        .filter(|&(index, _)| pairs.chosen[index].is_none())
        .filter_map(|(index, ip)| Some((index, ip, route(ip)?)))
        .collect();
    for &(index, _, source) in &routed {
        pairs.assign(index, |rail| rail.ip == source);
    }
    // Every route leaves through an interface that is not a rail. That beats not connecting.
    if pairs.chosen.iter().all(Option::is_none) {
        for &(index, ip, source) in &routed {
            pairs.assign(index, |rail| {
                rail.ip.is_ipv4() == ip.is_ipv4() && (!rail.ip.is_loopback() || source == ip)
            });
        }
    }
    pairs.chosen
}

struct Pairs<'a> {
    local: &'a [Interface],
    chosen: Vec<Option<usize>>,
}

impl Pairs<'_> {
    /// Takes the least used rail that fits, and of equals the one with the same index.
    fn assign(&mut self, remote: usize, fits: impl Fn(&Interface) -> bool) {
        let uses = |rail| {
            self.chosen
                .iter()
                .filter(|&&chosen| chosen == Some(rail))
                .count()
        };
        self.chosen[remote] = (0..self.local.len())
            .filter(|&rail| fits(&self.local[rail]))
            .min_by_key(|&rail| (uses(rail), rail != remote));
    }
}

/// Connecting a UDP socket looks the route up and sends nothing.
fn route_source(destination: IpAddr) -> Option<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let any: IpAddr = match destination {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((destination, DISCARD_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
