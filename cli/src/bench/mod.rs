//! `ofi-nccl bench`. The process that the user or a launcher starts only supervises: each case
//! runs in fresh rank processes, so contenders share nothing and a crash is reported with its cause.

mod args;
mod job;
mod rank;
mod results;
mod supervisor;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub use args::{Args, seconds};
use job::Event;
pub use rank::{Poll, run as run_rank, spin};
use results::Contender;
use supervisor::Supervisor;

use crate::library;

/// The hidden subcommand that runs one rank.
pub const RANK_COMMAND: &str = "bench-rank";

const ROUNDS_WITH_BASELINE: usize = 5;

pub fn run(args: &Args) -> Result<ExitCode> {
    let plan = &args.plan;
    ensure!(
        plan.duration * 4 <= plan.timeout,
        "--timeout must be at least four times --duration"
    );
    let mut contenders = vec![Contender::new(library::find(args.plugin.as_deref())?)];
    if let Some(baseline) = &args.baseline {
        contenders.push(Contender::new(library::find(Some(baseline))?));
    }
    let rounds = plan.rounds.unwrap_or(if args.baseline.is_some() {
        ROUNDS_WITH_BASELINE
    } else {
        1
    });
    let mut supervisor = Supervisor::new(args)?;
    let cases = plan.cases();
    let progress = Progress::new(rounds * cases.len() * contenders.len(), supervisor.leads())?;

    for round in 0..rounds {
        // Whoever goes first may be favoured, so they take turns.
        let mut order: Vec<_> = contenders.iter_mut().collect();
        if round % 2 == 1 {
            order.reverse();
        }
        for &case in &cases {
            for contender in &mut order {
                let library = contender.library.clone();
                let step = format!("{} of {}", case.benchmark, library.display());
                progress.begin(&step);
                let heard = |event: Event| {
                    progress.bar.tick();
                    contender.note(event);
                };
                supervisor.run(&library, case, heard).context(step)?;
                progress.bar.inc(1);
            }
        }
    }
    drop(progress);

    if supervisor.leads() {
        let report = results::Report::new(plan, supervisor.ranks(), rounds, &contenders);
        let text = if args.json {
            serde_json::to_string_pretty(&report)?
        } else {
            report.to_string()
        };
        writeln!(std::io::stdout(), "{text}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A bar on a terminal, and a line for each step in a log.
struct Progress {
    bar: ProgressBar,
    lines: bool,
}

impl Progress {
    fn new(steps: usize, shown: bool) -> Result<Self> {
        let bar = if shown {
            ProgressBar::no_length()
        } else {
            ProgressBar::hidden()
        };
        bar.set_length(steps as u64);
        bar.set_style(ProgressStyle::with_template(
            "{spinner} {bar:24} {pos}/{len} {elapsed} {wide_msg}",
        )?);
        Ok(Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            lines: shown && !std::io::stderr().is_terminal(),
        })
    }

    fn begin(&self, step: &str) {
        if self.lines {
            eprintln!(
                "[{}/{}] {step}",
                self.bar.position() + 1,
                self.bar.length().unwrap_or(0)
            );
        }
        self.bar.set_message(step.to_owned());
    }
}
