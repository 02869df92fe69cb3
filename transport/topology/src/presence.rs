//! How many worker threads a rank can afford, given the other ranks on its cores.

use std::{
    collections::BTreeSet,
    fs,
    hash::{BuildHasher, RandomState},
    io,
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process, thread,
};

const MAX_LANES: usize = 8;
/// With fewer cores to a rank, lanes would only take turns with NCCL's own thread.
const MIN_CORES: usize = 4;

/// Shows this rank to the others on its cores for as long as it lives. It is an abstract socket's
/// name, which needs no file and vanishes however the process ends.
#[derive(Debug)]
pub struct Presence {
    _socket: UnixDatagram,
    /// What the names of all ranks with this affinity mask start with.
    prefix: String,
    cores: usize,
}

impl Presence {
    pub fn new() -> io::Result<Self> {
        let status = fs::read("/proc/thread-self/status")?;
        let status = String::from_utf8_lossy(&status);
        let mask = status
            .lines()
            .find(|line| line.starts_with("Cpus_allowed:"));
        Self::on(
            mask.unwrap_or_default(),
            thread::available_parallelism()?.get(),
        )
    }

    fn on(mask: &str, cores: usize) -> io::Result<Self> {
        let mask = crate::stable_hash(mask);
        let prefix = format!("ofi-nccl-{mask:016x}-");
        let id = RandomState::new().hash_one(process::id());
        let name = SocketAddr::from_abstract_name(format!("{prefix}{id:016x}"))?;
        let socket = UnixDatagram::bind_addr(&name)?;
        socket.shutdown(Shutdown::Read)?;
        Ok(Self {
            _socket: socket,
            prefix,
            cores,
        })
    }

    /// The live presences with the same mask in this network namespace, this one included.
    pub fn ranks(&self) -> usize {
        let sockets = fs::read("/proc/thread-self/net/unix").unwrap_or_default();
        let sockets = String::from_utf8_lossy(&sockets);
        // A table that changes while it is read can repeat a line.
        let ids: BTreeSet<_> = sockets
            .lines()
            .filter_map(|line| Some(line.split_once(&self.prefix)?.1))
            .collect();
        ids.len().max(1)
    }

    /// Ask as late as possible: ranks that have not started yet are not counted.
    pub fn lanes(&self) -> usize {
        match self.cores / self.ranks() {
            ..MIN_CORES => 0,
            cores => (cores - 1).min(MAX_LANES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(mask: &str, cores: usize) -> Presence {
        Presence::on(&format!("{mask} of {}", process::id()), cores).unwrap()
    }

    #[test]
    fn ranks_with_one_mask_share_its_cores() {
        let first = on("shared", 16);
        let _elsewhere = on("other", 16);
        let mut others = Vec::new();
        for lanes in [8, 7, 4, 3, 0, 0] {
            assert_eq!((first.ranks(), first.lanes()), (others.len() + 1, lanes));
            others.push(on("shared", 16));
        }
        others.truncate(1);
        assert_eq!(first.lanes(), 7);
    }

    #[test]
    fn two_cores_get_no_lanes() {
        assert_eq!([1, 2, 4].map(|cores| on("few", cores).lanes()), [0, 0, 3]);
    }

    #[test]
    fn real_presences_see_each_other() {
        let both = [Presence::new().unwrap(), Presence::new().unwrap()];
        assert!(both[0].ranks() >= 2);
    }
}
