//! Two hosts, which are network namespaces, joined by two rails.

use std::process::Command;
use std::thread;

use crate::nsys::Profile;
use crate::{built, eventually, report, run, under, words};

const HOSTS: [&str; 2] = ["a", "b"];

/// Host `a` has the interfaces `a0` and `a1`, and host `b` has `b0` and `b1`.
struct Network([String; 2]);

impl Network {
    fn new(name: &str) -> Self {
        let network = Self(HOSTS.map(|host| format!("ofi-{name}-{}-{host}", std::process::id())));
        let [a, b] = &network.0;
        for space in &network.0 {
            sh(&format!("ip netns add {space}"));
            sh(&format!("ip -n {space} link set lo up"));
        }
        for rail in 0..2 {
            sh(&format!(
                "ip -n {a} link add a{rail} type veth peer name b{rail} netns {b}"
            ));
            for (number, space, host) in [(1, a, "a"), (2, b, "b")] {
                sh(&format!(
                    "ip -n {space} address add 10.0.{rail}.{number}/24 dev {host}{rail}"
                ));
                sh(&format!("ip -n {space} link set {host}{rail} up"));
            }
        }
        // The kernel takes up to a second to notice a carrier.
        let links = |space| run(&mut words(&format!("ip -n {space} link show")));
        eventually(|| [a, b].map(|space| links(space).matches("state UP").count()) == [2, 2]);
        network
    }

    /// The report on a stream from `b` to `a`, whose rails run at these rates.
    fn report(&self, rates: [&str; 2]) -> String {
        for (rail, rate) in rates.iter().enumerate() {
            let shape = format!("root tbf rate {rate} burst 128k latency 500ms");
            sh(&format!(
                "tc -n {} qdisc add dev b{rail} {shape}",
                self.0[1]
            ));
        }
        let profiles = HOSTS.map(|_| Profile::new());
        thread::scope(|scope| {
            for (rank, profile) in profiles.iter().enumerate() {
                scope.spawn(move || run(&mut self.rank(rank, profile)));
            }
        });
        report(&profiles.each_ref().map(Profile::path))
    }

    fn rank(&self, rank: usize, profile: &Profile) -> Command {
        let mut command = under(
            &format!("ip netns exec {}", self.0[rank]),
            &profile.command(),
        );
        command.arg(built("ofi-nccl"));
        let bench =
            "bench --only=bandwidth --sizes=512K,1M --duration=0.5 -n 2 --rendezvous=10.0.0.1";
        command.args(bench.split(' ')).arg(format!("--rank={rank}"));
        command
            .env("NCCL_SOCKET_IFNAME", HOSTS[rank])
            .env("OFI_NCCL_FORCE_NUM_RAILS", "2");
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for space in &self.0 {
            let _ = Command::new("ip").args(["netns", "delete", space]).status();
        }
    }
}

fn sh(line: &str) {
    run(&mut words(line));
}

/// The sound rail is shaped too, so that the links set the rates and the machine's load does not.
#[test]
fn the_report_names_the_throttled_rail_and_nothing_else() {
    for (slow, rates) in [(0, ["40mbit", "400mbit"]), (1, ["400mbit", "40mbit"])] {
        let report = Network::new("slow").report(rates);
        let verdict = report.rsplit("\n\n").next().unwrap();
        assert!(
            verdict.contains(&format!(" rail: dev 0 rail {slow} (b{slow}) on ")),
            "{report}"
        );
        assert_eq!(verdict.lines().count(), 1, "{report}");
    }
}

#[test]
fn the_report_blames_neither_of_two_equal_rails() {
    let report = Network::new("even").report(["200mbit"; 2]);
    assert!(report.contains("\nNo outlier: "), "{report}");
}
