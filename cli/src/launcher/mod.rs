//! Learns from the environment which rank this process is, and where rank 0 runs.

mod pmi;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::RangedU64ValueParser;
use nccl_net_host::rendezvous::Rendezvous;
use serde::{Deserialize, Serialize};

/// Below Linux's ephemeral range, so that no outgoing connection holds one.
const PORTS: std::ops::Range<u32> = 20_000..32_000;

#[derive(clap::Args)]
pub struct Launch {
    /// Number of processes [default: the launcher's, or 2 for bench]
    #[arg(short = 'n', long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(2..=65_536))]
    pub ranks: Option<usize>,
    /// This process's rank, when starting each rank by hand
    #[arg(long, value_name = "R", requires_all = ["ranks", "rendezvous"])]
    pub rank: Option<usize>,
    /// Where rank 0 waits for the others [default: from the launcher]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub rendezvous: Option<Address>,
}

/// A host name or an IP address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host(pub String);

impl Host {
    pub fn loopback() -> Self {
        Self(Ipv4Addr::LOCALHOST.to_string())
    }

    fn ip(&self) -> Option<IpAddr> {
        let localhost = self.0.eq_ignore_ascii_case("localhost");
        if localhost {
            Some(Ipv4Addr::LOCALHOST.into())
        } else {
            self.0.parse().ok()
        }
    }

    pub fn is_loopback(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// A name listens on every address, since hosts often resolve their own name to loopback.
    pub fn listen(&self, port: u16) -> Result<TcpListener> {
        let anywhere = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let ips = self.ip().map_or(anywhere, |ip| vec![ip]);
        let addresses: Vec<_> = ips
            .into_iter()
            .map(|ip| SocketAddr::new(ip, port))
            .collect();
        TcpListener::bind(&addresses[..]).with_context(|| {
            format!(
                "rank 0 cannot listen on {} port {port}; choose another with --rendezvous",
                self.0
            )
        })
    }
}

/// The value of `--rendezvous`.
#[derive(Clone, Debug)]
pub struct Address {
    host: Host,
    port: Option<u16>,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let bare_ipv6 = text.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !bare_ipv6 => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (
                    host,
                    Some(port.ok_or("the port must be a number from 1 to 65535")?),
                )
            }
            _ => (text, None),
        };
        match host.trim_matches(['[', ']']) {
            "" => Err("the host is missing"),
            host => Ok(Self {
                host: Host(host.into()),
                port,
            }),
        }
    }
}

/// This process's place in a run whose ranks something else has started.
#[derive(Debug)]
pub struct Placement {
    pub rank: usize,
    pub ranks: usize,
    pub host: Host,
    pub port: u16,
}

impl Placement {
    /// Waits for all the other ranks.
    pub fn meet(&self, timeout: Duration) -> Result<Rendezvous> {
        let (rank, host, port) = (self.rank, self.host.0.as_str(), self.port);
        match rank {
            0 => Rendezvous::host(self.host.listen(port)?, self.ranks, timeout),
            _ => Rendezvous::join((host, port), rank, self.ranks, timeout),
        }
        .with_context(|| format!("rank {rank} cannot meet the others at {host} port {port}"))
    }
}

/// The variables that a launcher sets.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// The number of ranks on this host.
    local_ranks: &'static str,
    /// Where rank 0 runs, unless `MASTER_ADDR` says.
    find_host: fn(&Run) -> Result<Option<String>>,
}

struct Run {
    rank: usize,
    ranks: usize,
    timeout: Duration,
}

/// Innermost first: torchrun and mpirun are often started by Slurm. A batch script has
/// `SLURM_PROCID` too, so it takes a step's variables to mean that `srun` started us.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_ranks: "LOCAL_WORLD_SIZE",
        find_host: |_| Ok(None),
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        find_host: |_| Ok(slurm_host("SLURM_JOB_NODELIST").or_else(mpirun_host)),
    },
    Launcher {
        rank: "PMI_RANK",
        ranks: "PMI_SIZE",
        local_ranks: "MPI_LOCALNRANKS",
        find_host: pmi_host,
    },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        find_host: |_| Ok(slurm_host("SLURM_STEP_NODELIST")),
    },
];

/// `None` if this process is alone, and so must start every rank itself.
pub fn placement(args: &Launch, timeout: Duration) -> Result<Option<Placement>> {
    let launcher = LAUNCHERS
        .iter()
        .find(|launcher| var(launcher.rank).and(var(launcher.ranks)).is_some());
    let (rank, ranks) = match (args.rank.zip(args.ranks), launcher) {
        (Some(by_hand), _) => by_hand,
        (None, Some(launcher)) => (number(launcher.rank)?, number(launcher.ranks)?),
        (None, None) => (0, 1),
    };
    ensure!(
        rank < ranks,
        "rank {rank} is not one of {ranks} ranks, which count from 0"
    );
    if ranks == 1 {
        ensure!(
            args.rendezvous.is_none(),
            "--rendezvous needs --rank, or a launcher that starts two or more ranks"
        );
        return Ok(None);
    }
    if let Some(asked) = args.ranks.filter(|&asked| asked != ranks) {
        bail!("--ranks is {asked}, but the launcher started {ranks}");
    }
    let host = match (&args.rendezvous, launcher) {
        (Some(address), _) => Some(address.host.clone()),
        (None, Some(launcher)) => launcher.host(&Run {
            rank,
            ranks,
            timeout,
        })?,
        (None, None) => None,
    };
    let host = host
        .context("the launcher does not say where rank 0 runs; name its host with --rendezvous")?;
    let port = args
        .rendezvous
        .as_ref()
        .and_then(|address| address.port)
        .map_or_else(job_port, Ok)?;
    Ok(Some(Placement {
        rank,
        ranks,
        host,
        port,
    }))
}

impl Launcher {
    fn host(&self, run: &Run) -> Result<Option<Host>> {
        if var(self.local_ranks) == Some(run.ranks.to_string()) {
            return Ok(Some(Host::loopback()));
        }
        Ok(var("MASTER_ADDR")
            .map_or_else(|| (self.find_host)(run), |host| Ok(Some(host)))?
            .map(Host))
    }
}

/// A port that all ranks of this job agree on, and that other jobs are unlikely to pick.
fn job_port() -> Result<u16> {
    if var("MASTER_PORT").is_some() {
        // torchrun's agent is listening on that very port.
        let held: u16 = number("MASTER_PORT")?;
        return Ok(held.checked_add(1).unwrap_or_else(|| held - 1));
    }
    // Under mpirun, the ranks on its own host are outside the step that the others are in.
    let step = var("SLURM_STEP_ID").filter(|_| var("OMPI_COMM_WORLD_RANK").is_none());
    let ids = [var("SLURM_JOB_ID"), step, var("PMIX_NAMESPACE")];
    let bytes = ids.into_iter().flatten().flat_map(String::into_bytes);
    let offset = bytes.fold(0, |hash, byte| {
        (hash * 31 + u32::from(byte)) % PORTS.len() as u32
    });
    Ok((PORTS.start + offset) as u16)
}

fn pmi_host(run: &Run) -> Result<Option<String>> {
    if var("SLURM_STEP_NUM_TASKS") == Some(run.ranks.to_string()) {
        return Ok(slurm_host("SLURM_STEP_NODELIST"));
    }
    let ask = |_| pmi::first_host(number("PMI_FD")?, run.rank, run.timeout);
    var("PMI_FD")
        .map(ask)
        .transpose()
        .context("cannot learn rank 0's host over PMI; name it with --rendezvous")
}

/// Open MPI 4 gives mpirun's own address as `job;tcp://first,second:port`.
fn mpirun_host() -> Option<String> {
    let uri = var("OMPI_MCA_orte_hnp_uri")?;
    uri.split_once("tcp://")?
        .1
        .split([',', ':'])
        .next()
        .map(String::from)
}

fn slurm_host(variable: &str) -> Option<String> {
    var(variable).map(|list| first_of_hostlist(&list))
}

/// Expands the first name of a Slurm list such as `rack[2-3]n[07,09],login`.
fn first_of_hostlist(list: &str) -> String {
    let mut host = String::new();
    for piece in list.split(']') {
        let (text, ranges) = piece.split_once('[').unwrap_or((piece, ""));
        if let Some((last, _)) = text.split_once(',') {
            return host + last;
        }
        host += text;
        host.extend(ranges.chars().take_while(|c| !matches!(c, '-' | ',')));
    }
    host
}

/// A variable's value, unless it is unset or blank.
pub fn var(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number<T: FromStr>(name: &str) -> Result<T> {
    let value = var(name).unwrap_or_default();
    value
        .parse()
        .map_err(|_| anyhow!("{name} is {value:?}, which is not a valid number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostlists_yield_their_first_host() {
        for (list, first) in [
            ("gpu-7", "gpu-7"),
            ("a1,b[2-3]", "a1"),
            ("p5-st-[007-012,020],x", "p5-st-007"),
            ("rack[2,4]n[07-09].ib,rack9n1", "rack2n07.ib"),
        ] {
            assert_eq!(first_of_hostlist(list), first);
        }
    }

    #[test]
    fn addresses_take_an_optional_port() {
        for (text, host, port) in [
            (" node1 ", "node1", None),
            ("node1:29500", "node1", Some(29500)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[::1]:80", "::1", Some(80)),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.host.0.as_str(), address.port), (host, port));
        }
        for text in ["", ":80", "node1:", "node1:0", "node1:70000"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
