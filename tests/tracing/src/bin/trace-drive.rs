//! Takes the built plugin through one life cycle, sending to itself over loopback.

use std::time::{Duration, Instant};
use std::{env, io, process};

use anyhow::{Context as _, Result, bail, ensure};
use nccl_net_host::{Buffer, Context, Plugin, RecvComm, Region, Request, SendComm};

const USAGE: &str = "usage: trace-drive PLUGIN traffic | reinit | abort | exit | rounds";
/// One eager message and one that is striped.
const SIZES: [usize; 2] = [100, 1 << 20];
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [library, scenario] = &arguments[..] else {
        bail!(USAGE);
    };
    // v10 has no `finalize`.
    let version = (scenario == "exit").then_some(10);
    // SAFETY: the tests name the plugin.
    let plugin = unsafe { Plugin::load(library, version) }?;
    let connected = || Pair::connect(&plugin.init()?);
    match scenario.as_str() {
        "traffic" => connected()?.exchange(),
        "reinit" => {
            // Two inits that overlap, then one after both have been finalized.
            let (first, second) = (connected()?, connected()?);
            drop(first);
            second.exchange()?;
            drop(second);
            connected()?.exchange()
        }
        "abort" => connected()?.leave_in_flight(),
        "exit" => {
            let pair = connected()?;
            pair.leave_in_flight()?;
            process::exit(0)
        }
        "rounds" => {
            let pair = connected()?;
            for line in io::stdin().lines() {
                pair.exchange()?;
                println!("{}", line?);
            }
            Ok(())
        }
        _ => bail!(USAGE),
    }
}

/// The regions come first, to be dropped in NCCL's order.
struct Pair {
    source: Region,
    target: Region,
    sender: SendComm,
    receiver: RecvComm,
}

impl Pair {
    fn connect(context: &Context) -> Result<Self> {
        let (listener, mut handle) = context.listen(0)?;
        let (mut sender, mut receiver) = (None, None);
        until(|| {
            if sender.is_none() {
                sender = context.connect(0, &mut handle)?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            Ok(sender.is_some() && receiver.is_some())
        })?;
        let (sender, receiver) = sender.zip(receiver).context("not connected")?;
        Ok(Self {
            source: sender.register(&Buffer::new(SIZES[1])?)?,
            target: receiver.register(&Buffer::new(SIZES[1])?)?,
            sender,
            receiver,
        })
    }

    /// Ten messages of each size.
    fn exchange(&self) -> Result<()> {
        for size in SIZES.repeat(10) {
            let (mut send, mut receive) = self.post(size)?;
            until(|| Ok(send.test()? & receive.test()?))?;
        }
        Ok(())
    }

    fn post(&self, size: usize) -> Result<(Request<'_>, Request<'_>)> {
        let receive = self.receiver.irecv(&[self.target.span(0..size)])?;
        let mut receive = receive.context("no room for a receive")?;
        let mut send = None;
        until(|| {
            receive.test()?;
            send = self.sender.isend(self.source.span(0..size))?;
            Ok(send.is_some())
        })?;
        Ok((send.context("no room for a send")?, receive))
    }

    /// Leaves a transfer under way, and a receive that nothing answers.
    fn leave_in_flight(&self) -> Result<()> {
        self.exchange()?;
        self.post(SIZES[1])?;
        self.receiver
            .irecv(&[self.target.all()])?
            .context("no room for a receive")?;
        Ok(())
    }
}

fn until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !done()? {
        ensure!(started.elapsed() < PATIENCE, "the plugin made no progress");
    }
    Ok(())
}
