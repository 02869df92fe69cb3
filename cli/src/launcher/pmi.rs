//! Just enough of the PMI-1 wire protocol to share one host name. The mpirun of MPICH and Intel
//! MPI puts no address in the environment, only a socket to its key-value store.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const KEY: &str = "ofi-nccl-host";

/// The name of rank 0's host. Every rank must ask, once.
pub fn first_host(fd: RawFd, rank: usize, timeout: Duration) -> Result<String> {
    // SAFETY: this only reads the flags, and fails on a bad descriptor.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
    ensure!(flags != -1, "PMI_FD {fd} is not open");
    // SAFETY: the descriptor is open, and the launcher left it for this process's PMI client.
    let socket = unsafe { UnixStream::from_raw_fd(fd) };
    socket.set_read_timeout(Some(timeout))?;
    let mut replies = BufReader::new(&socket).lines();
    let mut ask = |command: &str| -> Result<String> {
        (&socket).write_all(format!("cmd={command}\n").as_bytes())?;
        let reply = replies.next().context("the launcher hung up")??;
        ensure!(
            field(&reply, "rc").unwrap_or("0") == "0",
            "the launcher answered {reply:?}"
        );
        Ok(reply)
    };

    ask("init pmi_version=1 pmi_subversion=1")?;
    let reply = ask("get_my_kvsname")?;
    let store = field(&reply, "kvsname")?;
    if rank == 0 {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
        ask(&format!(
            "put kvsname={store} key={KEY} value={}",
            host.trim()
        ))?;
    }
    ask("barrier_in")?;
    let reply = ask(&format!("get kvsname={store} key={KEY}"))?;
    ask("finalize")?;
    field(&reply, "value").map(String::from)
}

fn field<'a>(reply: &'a str, name: &str) -> Result<&'a str> {
    let value = reply
        .split(' ')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.with_context(|| format!("the launcher answered {reply:?}, without {name}"))
}
