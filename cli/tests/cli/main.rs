//! Runs the built program against the mock plugin and the real one, on loopback.

mod bench;
mod doctor;
mod host;
mod launchers;
mod links;
mod report;
mod select;

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_ofi-nccl");

/// Cargo builds it beside the tests.
fn mock() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libnccl_net_mock.so")
}

fn plugin() -> PathBuf {
    mock().with_file_name("libnccl_net_ofi.so")
}

/// A brief `ofi-nccl bench` of the mock, in an empty environment.
fn bench(options: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command
        .env_clear()
        .args(["bench", "--duration=0.001", "--plugin"])
        .arg(mock());
    command.args(options.split_whitespace());
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{}", stderr(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: &Output, cause: &str) {
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(
        stderr(output).contains(cause),
        "no {cause:?} in: {}",
        stderr(output)
    );
    assert!(output.stdout.is_empty(), "{output:?}");
}
