//! Peers that die, fall silent, or are merely late.

use std::os::unix::process::ExitStatusExt;

use nccl_net_host::NcclResult;
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    most: [
        a_killed_peer_fails_whatever_waits_for_it,
        a_stopped_peer_draws_a_warning_and_then_an_error,
        a_late_peer_is_never_failed,
    ],
    sample: [
        a_peer_that_is_continued_in_time_carries_on,
        a_forked_child_does_not_keep_a_dead_peer_alive,
    ],
    verbs: [a_killed_sender_is_noticed_on_verbs, a_killed_receiver_is_noticed_on_verbs],
    plain_tcp: [abort_on_error_ends_the_process],
}

const REMOTE: NcclResult = NcclResult::REMOTE_ERROR;

/// Known fault: a peer is killed before we connect, while we are idle, in the middle of a send, or
/// while we only wait to receive, and we wait for ever. One rank is in each of those states.
fn a_killed_peer_fails_whatever_waits_for_it(job: &Job) {
    const ENDLESS: Plan = Plan::of(u64::MAX, &[300 * KIB]);
    let limit = time_to_notice_death(job);
    job.set_time("OFI_NCCL_LINGER", MOMENT);
    let victim = job.spawn(|rank| {
        let (_listener, handle) = rank.context().listen(0).unwrap();
        rank.post_handle("unconnected", &handle);
        let comms = (
            rank.accept("idle"),
            rank.connect("receiving"),
            rank.accept("sending"),
        );
        let mut receiver = Receiver::new(&comms.2, ENDLESS);
        until(|| receiver.step().unwrap());
        rank.reach("ready");
        finish(&mut [&mut receiver]).unwrap();
    });
    let survivors: [fn(&Rank); 4] = [
        |rank| {
            let (context, mut handle) = (rank.context(), rank.take_handle("unconnected"));
            rank.reach("loaded");
            rank.wait("killed");
            assert_fails(poll(|| context.connect(0, &mut handle)), REMOTE);
        },
        |rank| {
            let comm = rank.connect("idle");
            rank.reach("connected");
            rank.wait("killed");
            assert_fails(Plan::of(u64::MAX, &[8]).send(&comm), REMOTE);
        },
        |rank| assert_fails(ENDLESS.receive(&rank.accept("receiving")), REMOTE),
        |rank| assert_fails(ENDLESS.send(&rank.connect("sending")), REMOTE),
    ];
    let survivors = survivors.map(|body| job.spawn(body));
    ["loaded", "connected", "ready"]
        .iter()
        .for_each(|note| job.wait(note));
    victim.kill();
    job.reach("killed");
    let pid = victim.pid.to_string();
    let noticed = |rank: &Process| !rank.log.warnings(&[&pid, "device 0", "rail 0"]).is_empty();
    job.within(limit, || {
        survivors
            .iter()
            .all(|rank| rank.has_ended() && noticed(rank))
    });
    for rank in &survivors[1..] {
        rank.log.assert_warned(&[&victim.name()]);
    }
}

/// After at most one error, verbs answers "try again" for ever. The peer timeout stays at a minute.
fn notice_death(stream: &Stream, victim: &Process, survivor: &Process) {
    victim.kill();
    stream.fails_within(survivor, 5 * SECOND);
    (survivor.log).assert_warned(&[&victim.name(), "device 0", "rail 0"]);
}

fn a_killed_sender_is_noticed_on_verbs(job: &Job) {
    let stream = Stream::start(job, None);
    notice_death(&stream, &stream.sender, &stream.receiver);
}

fn a_killed_receiver_is_noticed_on_verbs(job: &Job) {
    let stream = Stream::start(job, None);
    notice_death(&stream, &stream.receiver, &stream.sender);
}

fn a_stopped_peer_draws_a_warning_and_then_an_error(job: &Job) {
    shorten_deadlines(job);
    let stream = Stream::start(job, None);
    let (stopped, waiting, awaited) = match job.fabric.rails {
        2 => (&stream.receiver, &stream.sender, "send(s)"),
        _ => (&stream.sender, &stream.receiver, "receive(s)"),
    };
    stopped.stop();
    let waited = stream.fails_within(waiting, 10 * SECOND);
    assert!(waited > SECOND, "the timeout is 2 s, not {waited:?}");
    let warnings = waiting
        .log
        .warnings(&[&stopped.name(), "has not answered", awaited]);
    let is_error = |line: &String| line.contains("OFI_NCCL_PEER_TIMEOUT");
    assert!(
        !is_error(&warnings[0]) && warnings.iter().any(is_error),
        "{warnings:#?}"
    );
}

fn a_peer_that_is_continued_in_time_carries_on(job: &Job) {
    job.set_time("OFI_NCCL_STALL_WARNING", MOMENT);
    let stream = Stream::start(job, None);
    for (stopped, waiting) in [
        (&stream.sender, &stream.receiver),
        (&stream.receiver, &stream.sender),
    ] {
        stopped.stop();
        job.until(|| {
            !waiting
                .log
                .warnings(&[&stopped.name(), "has not answered"])
                .is_empty()
        });
        stopped.signal(libc::SIGCONT);
        stream.flows_within(10 * SECOND);
        waiting.log.assert_informed(&["answers again"]);
    }
    stream.finish();
}

/// Each side makes no call for twice the peer timeout, while the other waits for it.
fn a_late_peer_is_never_failed(job: &Job) {
    job.set_time("OFI_NCCL_PEER_TIMEOUT", 3 * SECOND / 2);
    let logs = job.pair(
        |rank| {
            let (sender, receiver) = (rank.connect("out"), rank.accept("in"));
            exchange(&sender, &receiver, Plan::BRIEF);
        },
        |rank| {
            let (receiver, sender) = (rank.accept("out"), rank.connect("in"));
            std::thread::sleep(scaled(3 * SECOND));
            exchange(&sender, &receiver, Plan::BRIEF);
        },
    );
    logs.iter()
        .for_each(|log| log.assert_no_warning(&["has not answered"]));
}

/// A data loader's worker inherits the sockets, so the kernel reports nothing when the rank dies.
fn a_forked_child_does_not_keep_a_dead_peer_alive(job: &Job) {
    shorten_deadlines(job);
    let parent = job.spawn(|rank| {
        let comm = rank.connect("comm");
        Plan::BRIEF.send(&comm).unwrap();
        // SAFETY: the child only waits for the job to close its standard input.
        unsafe {
            if libc::fork() == 0 {
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        rank.reach("forked");
        rank.park()
    });
    let survivor = job.spawn(|rank| {
        let comm = rank.accept("comm");
        Plan::BRIEF.receive(&comm).unwrap();
        rank.reach("received");
        assert_fails(Plan::BRIEF.receive(&comm), REMOTE);
    });
    job.wait("forked");
    job.wait("received");
    parent.kill();
    job.within(10 * SECOND, || survivor.has_ended());
    survivor.log.assert_warned(&[&parent.name()]);
}

fn abort_on_error_ends_the_process(job: &Job) {
    job.set("OFI_NCCL_ABORT_ON_ERROR", "yes");
    let stream = Stream::start(job, None);
    stream.receiver.may_fail();
    stream.sender.kill();
    assert_eq!(stream.receiver.end().signal(), Some(libc::SIGABRT));
    assert_eq!(stream.failure(&stream.receiver), None);
    stream.receiver.log.assert_warned(&[&stream.sender.name()]);
}
