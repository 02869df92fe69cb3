//! Tracing under the real tools, which `ci/tools-tracing` installs. The plugin, the LTTng
//! provider and `ofi-nccl` must be built already, in the profile of these tests.

mod events;
mod lttng;
mod nsys;
mod plugin;
mod sampler;
mod slow_rail;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const EMIT: &str = env!("CARGO_BIN_EXE_trace-emit");
const DRIVE: &str = env!("CARGO_BIN_EXE_trace-drive");

fn built(name: &str) -> PathBuf {
    ofi_tracing_tests::built_beside(Path::new(DRIVE), name)
}

/// Adds `trace-drive` and its arguments to `launcher`, with two rails on loopback.
fn drive(mut launcher: Command, scenario: &str) -> Command {
    launcher
        .arg(DRIVE)
        .arg(built("libnccl_net_ofi.so"))
        .arg(scenario);
    launcher
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("OFI_NCCL_FORCE_NUM_RAILS", "2");
    launcher
}

/// `command`, run by a `launcher` that enters a namespace. nsys must be in its program's.
fn under(launcher: &str, command: &Command) -> Command {
    let mut launched = words(launcher);
    launched.arg(command.get_program()).args(command.get_args());
    launched.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    launched
}

fn words(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn report(exports: &[PathBuf]) -> String {
    run(Command::new(built("ofi-nccl")).arg("report").args(exports))
}

/// The standard output of a command that must succeed.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    stdout.into_owned()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came to hold");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A child that does not outlive its test. SIGTERM lets nsys and LTTng end their own children.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}
