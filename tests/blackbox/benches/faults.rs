//! How long real faults between two network namespaces take to be noticed and got over, under
//! checked traffic and default settings.

use std::time::{Duration, Instant};

use ofi_blackbox::{Fabric, Job, MIB, Network, Stream, serve_as_rank};

const LIMIT: Duration = Duration::from_secs(90);

type Change = fn(&Network);

fn main() {
    serve_as_rank();
    if let Some(obstacle) = Network::obstacle() {
        panic!("this needs network namespaces: {obstacle}");
    }
    println!("Seconds from the fault; taking back counts from the repair.");
    print_row("", ["warning", "error", "resumed", "taken back"]);
    measure("link down, rail 0 of 2", |job| {
        lose_rail(
            job,
            |network| drop(network.a.run("ip link set dev a0 down")),
            |network| drop(network.a.run("ip link set dev a0 up")),
        )
    });
    measure("nftables drop, rail 0 of 2", |job| {
        lose_rail(job, |it| it.drop_packets(0), |it| it.pass_packets(0))
    });
    measure("SIGKILL", |job| {
        lose_peer(job, |stream, _| stream.sender.kill())
    });
    measure("SIGSTOP", |job| {
        lose_peer(job, |stream, _| stream.sender.stop())
    });
    measure("nftables drop, both rails", |job| {
        lose_peer(job, |_, it| (0..2).for_each(|rail| it.drop_packets(rail)))
    });
}

fn print_row(name: &str, cells: [impl AsRef<str>; 4]) {
    let cells = cells.map(|cell| format!("{:>12}", cell.as_ref()));
    println!("{name:28}{}", cells.concat());
}

fn measure(name: &str, fault: fn(&Job) -> [Option<Duration>; 4]) {
    let times = Job::conduct(Fabric::tcp(), |job| {
        job.allow(LIMIT);
        fault(job)
    });
    let seconds = |time: Duration| format!("{:.2}", time.as_secs_f64());
    let times = times.unwrap_or_else(|report| panic!("{report}"));
    print_row(name, times.map(|time| time.map_or("-".into(), seconds)));
}

fn lose_rail(job: &Job, fail: Change, repair: Change) -> [Option<Duration>; 4] {
    let network = Network::new(2);
    let stream = Stream::start(job, Some(&network));
    job.until(|| {
        ["a0", "a1"]
            .iter()
            .all(|rail| network.a.bytes_sent(rail) > MIB)
    });
    let start = Instant::now();
    fail(&network);
    // More messages than can have been under way when the fault struck.
    let goal = stream.received() + 16;
    let (mut warned, mut resumed) = (None, None);
    job.within(LIMIT, || {
        stream.assert_sound();
        warned = warned.or(stream
            .logged("WARN", &["rail 0 to peer"])
            .then(|| start.elapsed()));
        resumed = resumed.or((stream.received() >= goal).then(|| start.elapsed()));
        warned.is_some() && resumed.is_some()
    });
    repair(&network);
    let back = stream.await_return(0);
    stream.finish();
    [warned, None, resumed, Some(back)]
}

fn lose_peer(job: &Job, fail: fn(&Stream, &Network)) -> [Option<Duration>; 4] {
    let network = Network::new(2);
    let stream = Stream::start(job, Some(&network));
    let start = Instant::now();
    fail(&stream, &network);
    job.within(LIMIT, || !stream.receiver.log.warnings(&[]).is_empty());
    let warned = start.elapsed();
    let failed = warned + stream.fails_within(&stream.receiver, LIMIT);
    [Some(warned), Some(failed), None, None]
}
