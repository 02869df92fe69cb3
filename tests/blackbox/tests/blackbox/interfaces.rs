//! Which interfaces become rails, and which of a peer's they talk to.

use ofi_blackbox::*;

scenarios! {
    plain_tcp: [
        filters_narrow_a_host_with_twenty_interfaces,
        loopback_serves_when_nothing_else_exists,
    ],
    tcp_links: [rails_pair_by_subnet_past_those_that_lead_nowhere, ipv6_serves_without_ipv4],
}

/// The line in which `init` says what it has chosen.
fn summary(log: &Log) -> String {
    let lines = log.lines("INFO", &["tcp", "rail", "GPUDirect"]);
    lines
        .first()
        .expect("no INFO line sums up the choice")
        .clone()
}

/// Known fault: among bridges, link-local and dead interfaces the wrong one is taken, in silence.
fn filters_narrow_a_host_with_twenty_interfaces(job: &Job) {
    const USABLE: [&str; 5] = ["eth0", "eth1", "eth10", "ib0", "docker0"];
    let network = Network::new(0);
    let host = &network.a;
    for (subnet, name) in USABLE.iter().enumerate() {
        host.dead_end(name, &format!("10.1.{subnet}.1/24"));
    }
    for index in 0..3 {
        host.dead_end(&format!("local{index}"), &format!("169.254.{index}.1/24"));
        host.run(&format!("ip link add name unplugged{index} type veth"));
        host.raise(&format!("unplugged{index}"), &format!("10.2.{index}.1/24"));
    }
    for (variable, value, expected) in [
        ("NCCL_SOCKET_IFNAME", "", &USABLE[..4]),
        ("NCCL_SOCKET_IFNAME", "eth1", &["eth1", "eth10"]),
        ("NCCL_SOCKET_IFNAME", "=eth1,ib0", &["eth1", "ib0"]),
        ("NCCL_SOCKET_IFNAME", "^eth", &["ib0"]),
        ("NCCL_SOCKET_IFNAME", "docker", &["docker0"]),
        ("FI_TCP_IFACE", "eth10", &["eth10"]),
        (
            "OFI_NCCL_EXCLUDE_TCP_IF",
            "eth0, ib0",
            &["eth1", "eth10", "docker0"],
        ),
    ] {
        job.set(variable, value);
        let log = job.spawn_on(Some(host), |rank| drop(rank.init())).finish();
        job.unset(variable);
        let summary = summary(&log);
        let words: Vec<_> = summary.split(|it: char| !it.is_alphanumeric()).collect();
        let chosen: Vec<_> = USABLE.into_iter().filter(|it| words.contains(it)).collect();
        assert_eq!(chosen, expected, "{variable}={value}: {summary}");
        assert!(
            !summary.contains("local") && !summary.contains("unplugged"),
            "{summary}"
        );
        if value.is_empty() {
            log.assert_informed(&["docker0", "OFI_NCCL_EXCLUDE_TCP_IF"]);
            log.assert_informed(&["local0", "link-local"]);
        }
    }
}

fn loopback_serves_when_nothing_else_exists(job: &Job) {
    let network = Network::new(0);
    let talker = job.spawn_on(Some(&network.a), |rank| {
        crate::common::talk_to_self(rank.context())
    });
    assert!(summary(&talker.finish()).contains("lo"));
}

/// Known fault: a rail that cannot reach the peer stalls the connection. The hosts also list their
/// good interfaces in opposite orders, and each has a bridge with the same address.
fn rails_pair_by_subnet_past_those_that_lead_nowhere(job: &Job) {
    let network = Network::new(0);
    network.cable(("net0", "10.0.0.1/24"), ("net1", "10.0.0.2/24"));
    network.cable(("net1", "10.0.1.1/24"), ("net0", "10.0.1.2/24"));
    for (host, number) in [(&network.a, 1), (&network.b, 2)] {
        host.dead_end("bridge0", "172.18.0.1/16");
        host.dead_end("cut0", &format!("10.5.0.{number}/24"));
        host.dead_end("lonely0", &format!("10.6.{number}.1/24"));
    }
    let stream = Stream::start(job, Some(&network));
    job.until(|| {
        ["net0", "net1"]
            .iter()
            .all(|rail| network.a.bytes_sent(rail) > 2 * MIB)
    });
    stream.finish();
}

fn ipv6_serves_without_ipv4(job: &Job) {
    let network = Network::new(0);
    network.cable(("a0", "fd00::1/64"), ("b0", "fd00::2/64"));
    job.set("NCCL_SOCKET_IFNAME", "a,b");
    Stream::start(job, Some(&network)).finish();
    assert!(network.a.bytes_sent("a0") > MIB);
}
