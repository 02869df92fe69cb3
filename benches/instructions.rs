//! Counts a plugin's own instructions for each message, under callgrind.
//!
//! One thread sends and receives, so no count depends on timing. A message's cost is all that runs
//! inside the plugin's entry points, less what runs inside its calls to libfabric.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use nccl_net_host::{Buffer, Plugin, RecvComm, Region, SendComm};

const MESSAGES: usize = 2000;
const PROFILED_FUNCTIONS: usize = 12;
/// Keeps glibc from `rep movsb`, which callgrind counts as one instruction for each byte.
const VECTOR_COPIES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x40000000";

/// Instructions by function name.
type Functions = BTreeMap<String, f64>;

#[derive(Parser)]
struct Options {
    /// The libraries to compare
    #[arg(required = true)]
    plugins: Vec<PathBuf>,
    /// Message sizes in bytes
    #[arg(long, value_delimiter = ',', default_values_t = [8, 4096, 524288])]
    sizes: Vec<usize>,
    /// Messages in flight
    #[arg(long, value_delimiter = ',', default_values_t = [1, 8])]
    windows: Vec<usize>,
    /// List the functions that cost most, each with the code inlined into it
    #[arg(long)]
    profile: bool,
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
            let count = |plugin: &PathBuf| count(&plugin.canonicalize()?, size, window, profile);
            let counts: Vec<_> = options.plugins.iter().map(count).collect::<Result<_>>()?;
            print!("{size:>8} {window:>6}");
            for functions in &counts {
                print!(" {:>8.0}", functions.values().sum::<f64>());
            }
            println!();
            if options.profile {
                for (plugin, functions) in options.plugins.iter().zip(&counts) {
                    print_largest(plugin, functions);
                }
            }
        }
    }
    Ok(())
}

fn print_largest(plugin: &Path, functions: &Functions) {
    let total: f64 = functions.values().sum();
    let mut largest: Vec<_> = functions.iter().collect();
    largest.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    println!("{:16}{}", "", plugin.display());
    for (name, cost) in largest.into_iter().take(PROFILED_FUNCTIONS) {
        println!("{cost:>24.0} {:>3.0}%  {name}", 100.0 * cost / total);
    }
}

fn count(plugin: &Path, size: usize, window: usize, profile: &Path) -> Result<Functions> {
    let status = Command::new("valgrind")
        .args([
            "--quiet",
            "--tool=callgrind",
            "--toggle-collect=measured_rounds",
            "--compress-pos=no",
            "--compress-strings=no",
            "--separate-recs=1",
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
        // Or else the count would include polls that wait for the strict provider's thread.
        .env("STRICT_INSTANT", "1")
        .env("GLIBC_TUNABLES", VECTOR_COPIES)
        .status()
        .context("running valgrind")?;
    ensure!(
        status.success(),
        "{} failed under callgrind",
        plugin.display()
    );
    let mut functions = own_instructions(
        &std::fs::read_to_string(profile)?,
        &plugin.to_string_lossy(),
    );
    ensure!(
        !functions.is_empty(),
        "callgrind saw nothing run in {}",
        plugin.display()
    );
    let messages = (MESSAGES / window * window) as f64;
    functions.values_mut().for_each(|cost| *cost /= messages);
    Ok(functions)
}

/// The code of each function in `plugin`, and the whole of each call from there into any library
/// but libfabric and its providers. To callgrind, a jump to another function is a call too.
fn own_instructions(profile: &str, plugin: &str) -> Functions {
    let is_counted = |object: &str| {
        object != plugin && !object.contains("libfabric.so") && !object.ends_with("fi.so")
    };
    let cost = |line: &str| line.split(' ').nth(1)?.parse::<f64>().ok();
    let mut functions = Functions::new();
    let (mut object, mut function) = ("", "");
    let (mut called_object, mut called_function) = (None, "");
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        let mut spent = None;
        match line.split_once('=') {
            Some(("ob", name)) => object = name,
            Some(("fn", name)) => function = name,
            Some(("cob", name)) => called_object = Some(name),
            Some(("cfn", name)) => called_function = name,
            Some(("calls", _)) => {
                let inclusive = lines.next().and_then(cost);
                // A call that names no object stays within the caller's.
                if called_object.take().is_some_and(is_counted) {
                    spent = Some(called_function).zip(inclusive);
                }
            }
            None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                spent = Some(function).zip(cost(line));
            }
            _ => {}
        }
        if let Some((name, cost)) = spent.filter(|_| object == plugin) {
            *functions.entry(name.to_owned()).or_default() += cost;
        }
    }
    functions
}

fn exchange(plugin: &Path, size: usize, window: usize) -> Result<()> {
    // SAFETY: the user names an ncclNet plugin.
    let plugin = unsafe { Plugin::load(plugin, None) }?;
    let (sending, receiving) = (plugin.init()?, plugin.init()?);
    // Two ranks share no endpoint, but a plugin may keep one for each thread.
    let listening = std::thread::scope(|scope| scope.spawn(|| receiving.listen(0)).join());
    let (listener, mut handle) = listening.expect("listening panicked")?;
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
