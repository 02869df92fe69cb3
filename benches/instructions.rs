//! Counts a plugin's own instructions for each message, under callgrind.
//!
//! One thread sends and receives, so no count depends on timing. A message's cost is all that runs
//! inside the plugin's entry points, less what runs inside its calls to libfabric.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use nccl_net_host::{Buffer, Plugin, RecvComm, Region, SendComm};

const MESSAGES: usize = 2000;

#[derive(Parser)]
struct Options {
    /// The libraries to compare
    #[arg(required = true)]
    plugins: Vec<PathBuf>,
    /// Message sizes in bytes
    #[arg(long, value_delimiter = ',', default_values_t = [8, 4096, 131072])]
    sizes: Vec<usize>,
    /// Messages in flight
    #[arg(long, value_delimiter = ',', default_values_t = [1, 8])]
    windows: Vec<usize>,
    /// Keep callgrind's last profile here
    #[arg(long)]
    keep: Option<PathBuf>,
    #[arg(long, hide = true)]
    under_callgrind: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.under_callgrind {
        return exchange(&options.plugins[0], options.sizes[0], options.windows[0]);
    }
    let scratch = tempfile::NamedTempFile::new()?;
    let profile = options.keep.as_deref().unwrap_or(scratch.path());
    println!(
        "{:>8} {:>6}  instructions a message, sent and received",
        "bytes", "window"
    );
    for &size in &options.sizes {
        for &window in &options.windows {
            print!("{size:>8} {window:>6}");
            for plugin in &options.plugins {
                print!(
                    " {:>8}",
                    count(&plugin.canonicalize()?, size, window, profile)?
                );
            }
            println!();
        }
    }
    Ok(())
}

fn count(plugin: &Path, size: usize, window: usize, profile: &Path) -> Result<u64> {
    let status = Command::new("valgrind")
        .args([
            "--quiet",
            "--tool=callgrind",
            "--toggle-collect=measured_rounds",
            "--compress-pos=no",
        ])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(std::env::current_exe()?)
        .args([
            "--under-callgrind",
            &format!("--sizes={size}"),
            &format!("--windows={window}"),
        ])
        .arg(plugin)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .status()
        .context("running valgrind")?;
    ensure!(
        status.success(),
        "{} failed under callgrind",
        plugin.display()
    );
    let own = own_instructions(
        &std::fs::read_to_string(profile)?,
        &plugin.to_string_lossy(),
    );
    Ok(own / (MESSAGES / window * window) as u64)
}

/// Sums the calls from this program into `plugin`, less those from `plugin` into a provider.
fn own_instructions(profile: &str, plugin: &str) -> u64 {
    let program = std::env::current_exe().unwrap_or_default();
    let is_fabric = |object: &str| {
        object != plugin && (object.contains("libfabric.so") || object.ends_with("fi.so"))
    };
    let mut objects = HashMap::new();
    let (mut caller, mut callee) = ("", None);
    let (mut entered, mut left) = (0, 0);
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            // An object's name is given with its number the first time, and by number after that.
            Some((key @ ("ob" | "cob"), value)) => {
                let (number, name) = value.split_once(' ').unwrap_or((value, ""));
                let name = *objects.entry(number).or_insert(name);
                if key == "ob" {
                    caller = name
                } else {
                    callee = Some(name)
                }
            }
            Some(("calls", _)) => {
                let cost = lines
                    .next()
                    .and_then(|line| line.split(' ').nth(1)?.parse().ok())
                    .unwrap_or(0u64);
                match callee.take() {
                    Some(callee) if callee == plugin && Path::new(caller) == program => {
                        entered += cost
                    }
                    Some(callee) if caller == plugin && is_fabric(callee) => left += cost,
                    _ => {}
                }
            }
            _ => {}
        }
    }
    entered - left
}

fn exchange(plugin: &Path, size: usize, window: usize) -> Result<()> {
    // SAFETY: the user names an ncclNet plugin.
    let plugin = unsafe { Plugin::load(plugin, None) }?;
    let (sending, receiving) = (plugin.init()?, plugin.init()?);
    let (listener, mut handle) = receiving.listen(0)?;
    let (mut sender, mut receiver) = (None, None);
    let (sender, receiver) = loop {
        sender = sender.map_or_else(|| sending.connect(0, &mut handle), |comm| Ok(Some(comm)))?;
        receiver = receiver.map_or_else(|| listener.accept(), |comm| Ok(Some(comm)))?;
        if sender.is_some() && receiver.is_some() {
            break sender.zip(receiver).context("connected")?;
        }
    };
    let from = sender.register(&Buffer::new(size.max(1) * window)?)?;
    let into = receiver.register(&Buffer::new(size.max(1) * window)?)?;
    let pair = Pair {
        sender,
        receiver,
        from,
        into,
        size,
        window,
    };
    pair.rounds(100)?;
    measured_rounds(&pair)
}

struct Pair {
    sender: SendComm,
    receiver: RecvComm,
    from: Region,
    into: Region,
    size: usize,
    window: usize,
}

#[unsafe(no_mangle)]
#[inline(never)]
fn measured_rounds(pair: &Pair) -> Result<()> {
    std::hint::black_box(pair.rounds(MESSAGES / pair.window))
}

impl Pair {
    /// As in NCCL, receives are posted first, and only the oldest request on each side is tested.
    fn rounds(&self, count: usize) -> Result<()> {
        let range = |slot: usize| slot * self.size..(slot + 1) * self.size;
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (mut sent, mut received) = (0, 0);
            while sent < self.window || received < self.window {
                while receives.len() < self.window
                    && let Some(request) = self
                        .receiver
                        .irecv(&[self.into.span(range(receives.len()))])?
                {
                    receives.push(request);
                }
                while sends.len() < self.window
                    && let Some(request) = self.sender.isend(self.from.span(range(sends.len())))?
                {
                    sends.push(request);
                }
                for (requests, done) in [(&mut sends, &mut sent), (&mut receives, &mut received)] {
                    while let Some(request) = requests.get_mut(*done)
                        && request.test()?
                    {
                        *done += 1;
                    }
                }
            }
            receives.clear();
            sends.clear();
        }
        Ok(())
    }
}
