//! `ofi-nccl`: the plugin's companion tools, one module for each subcommand.

mod bench;
mod library;
mod report;

use std::process::ExitCode;

use clap::Parser;

/// Tools for the ofi-nccl network plugin for NCCL.
#[derive(Parser)]
#[command(name = "ofi-nccl", version)]
enum Command {
    /// Measure an NCCL network plugin through its C table, without a GPU or MPI
    Bench(Box<bench::Args>),
    #[command(name = bench::RANK_COMMAND, hide = true)]
    BenchRank,
    /// Name the slow rail or peer in traces from nsys
    Report(report::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::run(&args),
        Command::BenchRank => bench::run_rank(),
        Command::Report(args) => report::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
