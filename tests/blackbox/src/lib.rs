//! Runs the built plugin in child processes, through its C tables alone.
//!
//! A scenario conducts a [`Job`]: it starts ranks, injects faults and reads their logs. A rank is
//! this same executable, told which function to run, so `main` must begin with [`serve_as_rank`].

mod board;
mod fabric;
mod job;
mod log;
mod network;
mod rank;
mod stream;
mod traffic;
mod usage;
mod wait;

use std::path::PathBuf;
use std::process::Command;

pub use board::Board;
pub use fabric::{Fabric, Provider};
pub use job::{Job, Process};
pub use log::Log;
pub use network::{Host, Network};
pub use rank::{Rank, serve_as_rank};
pub use stream::Stream;
pub use traffic::{Flow, Memory, Plan, Receiver, Sender, finish, pattern, pump};
pub use usage::Usage;
pub use wait::{complete, hold, poll, scaled, under_valgrind, until};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A product of the workspace, in the profile of the running test.
pub fn built(name: &str) -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let path = tests.parent().unwrap().with_file_name(name);
    assert!(path.exists(), "no {}: run `make build`", path.display());
    path
}

/// The library under test.
pub fn library() -> PathBuf {
    std::env::var_os("BLACKBOX_PLUGIN").map_or_else(|| built("libnccl_net_ofi.so"), PathBuf::from)
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("{command:?}: {error}"),
    };
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {complaint}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
