//! Long runs stay flat in memory, descriptors and threads. `BLACKBOX_SOAK=1` gives them their full
//! length.

use std::time::Duration;

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    sample: [
        messages_leave_nothing_behind,
        connections_leave_nothing_behind,
        reloads_leave_nothing_behind,
    ],
}

/// Pools may still reach a new high-water mark after the warm-up.
const SLACK: usize = 2 * MIB;

fn choose_length(job: &Job, short: u64, full: u64) {
    let is_full = std::env::var_os("BLACKBOX_SOAK").is_some_and(|value| value == "1");
    job.post("length", if is_full { full } else { short });
    job.allow(Duration::from_secs(if is_full { 3600 } else { 60 }));
}

/// Runs the job's length in ten parts, of which the first two are the warm-up.
fn stay_flat(rank: &Rank, mut part: impl FnMut(u64)) {
    let length: u64 = rank.read("length");
    (0..2).for_each(|_| part(length / 10));
    let before = Usage::now();
    (2..10).for_each(|_| part(length / 10));
    before.assert_flat(SLACK);
    rank.post(
        &format!("usage-{}", rank.index),
        format!("{before:?} to {:?}", Usage::now()),
    );
}

fn report(job: &Job, what: &str, ranks: usize) {
    if std::env::var_os("BLACKBOX_SOAK").is_some() {
        for rank in 0..ranks {
            let (length, usage) = (
                job.read::<u64>("length"),
                job.read::<String>(&format!("usage-{rank}")),
            );
            println!("{}, {length} {what}, rank {rank}: {usage}", job.fabric.name);
        }
    }
}

fn messages_leave_nothing_behind(job: &Job) {
    const SIZES: [usize; 250] = {
        let mut sizes = [48; 250];
        (sizes[10], sizes[100], sizes[200]) = (0, 5 * KIB, 260 * KIB);
        sizes
    };
    const PLAN: Plan = Plan::of(0, &SIZES).window(32);
    choose_length(job, 20_000, 10_000_000);
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let mut sender = Sender::new(&comm, PLAN);
            stay_flat(rank, |count| {
                sender.plan.count += count;
                finish(&mut [&mut sender]).unwrap();
            });
        },
        |rank| {
            let comm = rank.accept("comm");
            let mut receiver = Receiver::new(&comm, PLAN);
            stay_flat(rank, |count| {
                receiver.plan.count += count;
                finish(&mut [&mut receiver]).unwrap();
            });
        },
    );
    report(job, "messages", 2);
}

fn connections_leave_nothing_behind(job: &Job) {
    choose_length(job, 100, 10_000);
    job.pair(
        |rank| stay_flat(rank, |rounds| (0..rounds).for_each(|_| send_briefly(rank))),
        |rank| {
            stay_flat(rank, |rounds| {
                (0..rounds).for_each(|_| receive_briefly(rank))
            })
        },
    );
    report(job, "connections", 2);
}

/// Known fault: each round of loading, traffic and unloading leaks, or leaves a thread running.
fn reloads_leave_nothing_behind(job: &Job) {
    choose_length(job, if job.fabric.name == "tcp" { 200 } else { 20 }, 1000);
    job.run(|rank| {
        let threads = Usage::now().threads;
        stay_flat(rank, |rounds| {
            (0..rounds).for_each(|_| talk_to_self(&rank.init()))
        });
        rank.post("threads", Usage::now().threads - threads);
    });
    // The strict provider has one thread of its own.
    assert!(job.read::<usize>("threads") <= usize::from(job.fabric.is_strict()));
    report(job, "reloads", 1);
}
