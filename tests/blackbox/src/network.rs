//! Two hosts, which are network namespaces with no way out, joined by virtual cables.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{output_of, until};

/// On rail `N`, host `a` has `aN` at 10.0.N.1 and host `b` has `bN` at 10.0.N.2.
pub struct Network {
    pub a: Host,
    pub b: Host,
}

pub struct Host(String);

impl Network {
    /// Why namespaces cannot be made here, if they cannot.
    pub fn obstacle() -> Option<String> {
        Host::create().err()
    }

    pub fn new(rails: usize) -> Self {
        let [a, b] = [(); 2].map(|()| Host::create().unwrap());
        let network = Self { a, b };
        for rail in 0..rails {
            let [a, b] = [1, 2].map(|host| format!("10.0.{rail}.{host}/24"));
            network.cable((&format!("a{rail}"), &a), (&format!("b{rail}"), &b));
        }
        network
    }

    /// Joins the hosts through a new interface on each, given as its name and address.
    pub fn cable(&self, a: (&str, &str), b: (&str, &str)) {
        self.a.run(&format!(
            "ip link add name {} type veth peer name {} netns {}",
            a.0, b.0, self.b.0
        ));
        self.a.raise(a.0, a.1);
        self.b.raise(b.0, b.1);
        self.a.await_carrier(a.0);
        self.b.await_carrier(b.0);
    }

    /// Has nftables discard whatever arrives on a rail, at both ends, without a word to anyone.
    pub fn drop_packets(&self, rail: usize) {
        for (host, side) in self.sides() {
            host.run(&format!(
                "nft add table inet rail{rail} ; \
                 add chain inet rail{rail} in {{ type filter hook input priority 0 ; }} ; \
                 add rule inet rail{rail} in iifname {side}{rail} drop"
            ));
        }
    }

    pub fn pass_packets(&self, rail: usize) {
        for host in [&self.a, &self.b] {
            host.run(&format!("nft delete table inet rail{rail}"));
        }
    }

    /// Limits a rail in both directions.
    pub fn shape(&self, rail: usize, megabits: u32) {
        // A bucket of 4 ms holds what a timer tick lets through.
        let burst = (megabits * 500).max(128 << 10);
        for (host, side) in self.sides() {
            host.run(&format!(
                "tc qdisc replace dev {side}{rail} root \
                 tbf rate {megabits}mbit burst {burst} latency 100ms"
            ));
        }
    }

    fn sides(&self) -> [(&Host, char); 2] {
        [(&self.a, 'a'), (&self.b, 'b')]
    }
}

impl Host {
    fn create() -> Result<Self, String> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let name = format!("ofi-blackbox-{}-{number}", std::process::id());
        let added = Command::new("ip").args(["netns", "add", &name]).output();
        let added = added.map_err(|error| format!("ip: {error}"))?;
        if !added.status.success() {
            return Err(String::from_utf8_lossy(&added.stderr).trim().into());
        }
        let host = Self(name);
        host.run("ip link set lo up");
        Ok(host)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.0]).arg(program);
        command
    }

    /// Runs the words of `line`, with no shell, and returns what they print.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        output_of(self.command("env").args(line.split_whitespace()))
    }

    /// Adds an interface that is up and leads nowhere.
    pub fn dead_end(&self, name: &str, address: &str) {
        self.run(&format!(
            "ip link add name {name} type veth peer name {name}-end"
        ));
        self.run(&format!("ip link set dev {name}-end up"));
        self.raise(name, address);
        self.await_carrier(name);
    }

    pub fn raise(&self, name: &str, address: &str) {
        let immediately = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!(
            "ip address add {address} dev {name} {immediately}"
        ));
        self.run(&format!("ip link set dev {name} up"));
    }

    fn await_carrier(&self, name: &str) {
        let show = format!("ip link show dev {name}");
        until(|| self.run(&show).contains("state UP"));
    }

    pub fn bytes_sent(&self, name: &str) -> usize {
        let count = self.run(&format!("cat /sys/class/net/{name}/statistics/tx_bytes"));
        count.trim().parse().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "del", &self.0]).status();
    }
}
