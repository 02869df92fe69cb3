//! `ofi-nccl report`: reads nsys exports, sums them up by rail and by peer, and names the outlier.

mod export;
mod html;
mod summary;
mod tables;
mod trace;
mod verdict;

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use summary::Summary;
use trace::Trace;

const HOW_TO_RECORD: &str = "Record one with\n  \
    nsys profile -t nvtx --export=sqlite -o 'rank%p' COMMAND\n\
    where COMMAND sends through the plugin, and OFI_NCCL_NVTX_TRACE_DIMENSION is not NONE";

#[derive(clap::Args)]
pub struct Args {
    /// SQLite exports of nsys, of one rank or many
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Also write one self-contained page, with timelines
    #[arg(long, value_name = "PAGE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // `--html *.sqlite` makes the first trace the page.
    if let Some(page) = &args.html {
        ensure!(
            !export::is_sqlite(page),
            "{} is a trace: --html takes the name of the page to write",
            page.display()
        );
    }
    let trace = read(&args.files)?;
    let summary = Summary::new(&trace);
    let verdict = verdict::judge(&summary);
    if let Some(page) = &args.html {
        fs::write(page, html::page(&summary, &verdict))
            .with_context(|| format!("cannot write {}", page.display()))?;
    }
    write!(std::io::stdout(), "{}", tables::text(&summary, &verdict))?;
    Ok(ExitCode::SUCCESS)
}

/// A rank that used no network does not spoil the report of the others.
fn read(files: &[PathBuf]) -> Result<Trace> {
    let mut trace = Trace::default();
    let mut seen = HashSet::new();
    let mut empty = Vec::new();
    for file in files {
        let name = file.display().to_string();
        let real = file
            .canonicalize()
            .with_context(|| format!("cannot read {name}"))?;
        if seen.insert(real) && export::read(file, &mut trace)? == 0 {
            empty.push(name);
        }
    }
    let complaint = format!("none of the plugin's events are in {}", empty.join(", "));
    ensure!(empty.len() < seen.len(), "{complaint}. {HOW_TO_RECORD}");
    if !empty.is_empty() {
        eprintln!("warning: {complaint}");
    }
    trace.settle();
    Ok(trace)
}
