//! `ofi-nccl`: the plugin's companion tools, one module for each subcommand.

mod bench;
mod doctor;
mod launcher;
mod library;
mod report;
mod select;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// Tools for the ofi-nccl network plugin for NCCL.
#[derive(Parser)]
#[command(name = "ofi-nccl", version)]
enum Command {
    /// Start a command with the plugin selected, so that falling back to sockets is an error
    Run(select::RunArgs),
    /// Print the variables that `run` sets: eval "$(ofi-nccl env)"
    Env(select::EnvArgs),
    /// Check that NCCL would use the plugin and that it works; under a launcher, on every link
    Doctor(doctor::Args),
    #[command(name = doctor::PROBE_COMMAND, hide = true)]
    DoctorProbe,
    /// Measure an NCCL network plugin through its C table, without a GPU or MPI
    Bench(Box<bench::Args>),
    #[command(name = bench::RANK_COMMAND, hide = true)]
    BenchRank,
    /// Name the slow rail or peer in traces from nsys
    Report(report::Args),
    /// Print completions for a shell
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => select::run(&args),
        Command::Env(args) => select::env(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::DoctorProbe => doctor::run_probe(),
        Command::Completions { shell } => complete(shell),
        Command::Bench(args) => bench::run(&args),
        Command::BenchRank => bench::run_rank(),
        Command::Report(args) => report::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn complete(shell: Shell) -> Result<ExitCode> {
    // clap_complete would offer the hidden subcommands too.
    let all = Command::command();
    let shown = all.get_subcommands().filter(|each| !each.is_hide_set());
    let mut command = clap::Command::new("ofi-nccl")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "ofi-nccl", &mut script);
    // For bash, clap_complete 4.6 spells the hyphen of our name in two ways that never match.
    let script = String::from_utf8(script)?.replace("ofi__subcmd__nccl", "ofi__nccl");
    io::stdout().write_all(script.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
