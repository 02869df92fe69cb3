use std::{fs, net::IpAddr, os::unix::fs::symlink};

use ipnet::IpNet;
use ofi_settings::Settings;
use ofi_topology::{Interface, interfaces::*, pair, pair_with};
use tempfile::TempDir;

struct Host {
    addresses: Vec<HostAddress>,
    filters: Filters,
    settings: Settings,
    sysfs: TempDir,
}

impl Host {
    /// Each line is a name, an address, and any of `hw`, `down`, `on=LOWER` and a speed.
    fn new(lines: &str) -> Self {
        let sysfs = TempDir::new().unwrap();
        let address = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let dir = sysfs.path().join("class/net").join(words[0]);
            fs::create_dir_all(&dir).unwrap();
            for &word in &words[2..] {
                match (word, word.strip_prefix("on=")) {
                    ("down", _) => {}
                    ("hw", _) => fs::create_dir(dir.join("device")).unwrap(),
                    (_, Some(lower)) => {
                        symlink(format!("../{lower}"), dir.join(format!("lower_{lower}"))).unwrap()
                    }
                    (speed, _) => fs::write(dir.join("speed"), format!("{speed}\n")).unwrap(),
                }
            }
            let net: IpNet = words[1].parse().unwrap();
            HostAddress {
                name: words[0].into(),
                ip: net.addr(),
                prefix_len: net.prefix_len(),
                running: !words.contains(&"down"),
            }
        };
        let loopback = ["lo 127.0.0.1/8", "lo ::1/128"];
        Self {
            addresses: loopback
                .into_iter()
                .chain(lines.lines())
                .map(address)
                .collect(),
            filters: Filters::default(),
            settings: Settings {
                sysfs_root: sysfs.path().into(),
                ..Settings::default()
            },
            sysfs,
        }
    }

    fn choose(&self) -> Result<Choice, Error> {
        let offered: Vec<_> = self
            .addresses
            .iter()
            .rev()
            .map(|a| (a.name.clone(), a.ip))
            .collect();
        let choice = choose_with(&self.addresses, &offered, &self.filters, &self.settings)?;
        assert_eq!(
            choice.rails.len() + choice.skipped.len(),
            self.addresses.len()
        );
        assert!(
            choice
                .rails
                .iter()
                .all(|rail| offered[rail.offered].1 == rail.ip)
        );
        Ok(choice)
    }

    fn rails(&self) -> Vec<String> {
        self.choose()
            .unwrap()
            .rails
            .into_iter()
            .map(|rail| rail.name)
            .collect()
    }

    fn first_ip(&self) -> String {
        self.choose().unwrap().rails[0].ip.to_string()
    }
}

const CROWDED: &str = "docker0 172.17.0.1/16 10000
    veth9 10.9.0.1/24 10000
    eth0 10.0.0.1/24 hw 1000
    eth0 10.0.0.2/24
    eth0:1 10.0.0.3/24
    eth0 fe80::1/64
    eth1 fd00::1/64 hw 25000
    eth1 10.1.0.1/24
    eth10 10.10.0.1/24 hw -1
    eth2 10.2.0.1/24 hw down
    usb0 169.254.0.2/16 hw
    ib0 fd01::1/64 hw 100000
    bond0 10.3.0.1/24 on=eth2 50000";

#[test]
fn hardware_comes_first_then_speed_and_every_skip_has_its_reason() {
    let host = Host::new(CROWDED);
    assert_eq!(host.rails(), ["bond0", "eth1", "eth0", "eth10", "veth9"]);
    let Choice { rails, skipped } = host.choose().unwrap();
    assert_eq!(
        (rails[1].speed_mbps, rails[3].speed_mbps),
        (Some(25000), None)
    );
    for (ip, reason) in [
        ("127.0.0.1", Reason::Loopback),
        ("172.17.0.1", Reason::Excluded),
        ("10.0.0.2", Reason::SecondAddress),
        ("10.0.0.3", Reason::SecondAddress),
        ("fe80::1", Reason::LinkLocal),
        ("169.254.0.2", Reason::LinkLocal),
        ("10.2.0.1", Reason::Down),
        ("fd01::1", Reason::Ipv6),
    ] {
        let found = skipped.iter().find(|skip| skip.ip.to_string() == ip);
        assert_eq!(found.unwrap().reason, reason, "{ip}");
    }
}

#[test]
fn nccl_socket_ifname_has_nccls_syntax() {
    let mut host = Host::new(CROWDED);
    for (filter, rails) in [
        ("eth1", &["eth1", "eth10"][..]),
        ("=eth1", &["eth1"]),
        (" \"=eth0:5, bond0\"\r", &["bond0", "eth0"]),
        ("^eth,bond", &["veth9"]),
        ("^=eth1,bond0,veth", &["eth0", "eth10", "veth9"]),
        ("^eth,bond,veth", &["ib0"]),
        ("^eth,bond,veth,ib", &["lo"]),
        ("lo", &["lo"]),
        ("lo,bond", &["bond0", "lo"]),
        ("docker", &["docker0"]),
        ("usb0", &["usb0"]),
        ("", &["bond0", "eth1", "eth0", "eth10", "veth9"]),
    ] {
        host.filters.nccl_socket_ifname = Some(filter.into());
        assert_eq!(host.rails(), rails, "{filter:?}");
    }
}

#[test]
fn fi_tcp_iface_is_one_exact_name() {
    let mut host = Host::new(CROWDED);
    for (filter, rail) in [("eth1", "eth1"), ("loopback", "lo"), ("docker0", "docker0")] {
        host.filters.fi_tcp_iface = Some(filter.into());
        assert_eq!(host.rails(), [rail]);
    }
}

#[test]
fn the_users_own_exclude_list_always_holds() {
    let mut host = Host::new(CROWDED);
    host.settings.exclude_tcp_if = vec!["eth1".into(), "lo".into()];
    host.filters.nccl_socket_ifname = Some("eth,lo".into());
    assert_eq!(host.rails(), ["eth0", "eth10"]);
}

#[test]
fn ipv6_needs_the_setting_or_no_alternative() {
    let mut host = Host::new("eth0 10.0.0.1/24\neth0 fd00::1/64");
    assert_eq!(host.first_ip(), "10.0.0.1");
    host.settings.use_ipv6_tcp = true;
    assert_eq!(host.first_ip(), "fd00::1");
    assert_eq!(Host::new("eth0 fd00::1/64").first_ip(), "fd00::1");
    assert_eq!(Host::new("eth0 fe80::1/64").first_ip(), "127.0.0.1");
}

#[test]
fn the_eight_fastest_are_kept() {
    let lines: Vec<_> = (1..=20)
        .map(|n| format!("e{n} 10.{n}.0.1/24 hw {n}000"))
        .collect();
    let fastest: Vec<_> = (13..=20).rev().map(|n| format!("e{n}")).collect();
    assert_eq!(Host::new(&lines.join("\n")).rails(), fastest);
}

#[test]
fn a_filter_that_leaves_nothing_is_named_with_the_interfaces() {
    let mut host = Host::new(CROWDED);
    host.filters.nccl_socket_ifname = Some("eth2,ens".into());
    let message = host.choose().unwrap_err().to_string();
    for part in [
        "NCCL_SOCKET_IFNAME=\"eth2,ens\"",
        "eth0 10.0.0.1",
        "eth2 10.2.0.1 (down",
    ] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn the_real_loopback_is_found_and_pairs_with_itself() {
    let host = Host::new("");
    fs::remove_dir_all(host.sysfs.path().join("class")).unwrap();
    let offered = [("lo".to_owned(), ip("127.0.0.1"))];
    let rails = choose(&offered, &host.filters, &host.settings)
        .unwrap()
        .rails;
    assert_eq!(rails, [rail("127.0.0.1/8")]);
    assert_eq!(pair(&rails, &[ip("127.0.0.1")]), [Some(0)]);
    // Outside the rail's subnet, so this asks the kernel.
    assert_eq!(pair(&[rail("127.0.0.1/32")], &[ip("127.0.0.2")]), [Some(0)]);
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn rail(net: &str) -> Interface {
    let net: IpNet = net.parse().unwrap();
    let (ip, prefix_len) = (net.addr(), net.prefix_len());
    Interface {
        name: "lo".into(),
        ip,
        prefix_len,
        speed_mbps: None,
        offered: 0,
    }
}

/// The pairs, with -1 for none. Every route leaves from `source`, if there is one.
fn pairs(local: &str, remote: &str, source: Option<&str>) -> Vec<isize> {
    let local: Vec<_> = local.split(' ').map(rail).collect();
    let remote: Vec<_> = remote.split(' ').map(ip).collect();
    let pairs = pair_with(&local, &remote, |_| source.map(ip));
    pairs
        .iter()
        .map(|pair| pair.map_or(-1, |rail| rail as isize))
        .collect()
}

#[test]
fn rails_pair_by_subnet_then_by_route() {
    let local = "10.0.0.1/24 10.1.0.1/24 fd00::1/64";
    let remote = "fd00::2 10.1.0.2 10.7.0.2 10.0.0.2";
    assert_eq!(pairs(local, remote, None), [2, 1, -1, 0]);
    assert_eq!(pairs(local, remote, Some("10.1.0.1")), [2, 1, 1, 0]);
    assert_eq!(pairs(local, remote, Some("10.5.0.1")), [2, 1, -1, 0]);
}

#[test]
fn rails_on_one_nic_pair_by_index_and_share_evenly() {
    let (local, remote) = (
        "10.0.0.1/24 10.0.0.1/24",
        "10.0.0.2 10.0.0.2 10.0.0.2 10.0.0.2",
    );
    assert_eq!(pairs(local, remote, None), [0, 1, 0, 1]);
    assert_eq!(pairs(local, "10.7.0.2 10.7.0.2", Some("10.0.0.1")), [0, 1]);
    assert_eq!(pairs(local, "10.7.0.2 10.0.0.2", None), [-1, 1]);
}

#[test]
fn an_address_that_both_hosts_have_is_not_dialled() {
    let local = "10.0.0.1/24 192.168.122.1/24 127.0.0.1/8";
    assert_eq!(
        pairs(local, "10.0.0.2 192.168.122.1 127.0.0.1", None),
        [0, -1, -1]
    );
    assert_eq!(
        pairs(local, "10.0.0.1 192.168.122.1 127.0.0.1", None),
        [0, 1, 2]
    );
}

#[test]
fn a_route_through_another_interface_is_the_last_resort() {
    assert_eq!(pairs("10.0.0.1/24", "10.7.0.2", Some("10.5.0.1")), [0]);
    assert_eq!(pairs("127.0.0.1/8", "10.7.0.2", Some("10.5.0.1")), [-1]);
    assert_eq!(pairs("10.0.0.1/24", "fd00::2", Some("fd00::1")), [-1]);
}
