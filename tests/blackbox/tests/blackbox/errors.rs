//! Calls of the provider that fail, and operations that complete with an error.

use nccl_net_host::sys::{PTR_CUDA, PTR_HOST};
use nccl_net_host::{Buffer, NcclResult, Result};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    most: [a_later_requests_failure_reaches_the_oldest],
    small_strict: [each_setup_call_can_fail],
    registering: [each_registration_can_fail],
    strict: [
        cancelled_operations_fail_the_comm,
        a_burst_of_errors_on_several_threads_is_survived,
        a_provider_that_says_try_again_is_retried,
    ],
}

/// Known fault: the fifth of eight requests fails, and NCCL, which tests only the first, never
/// learns of it.
fn a_later_requests_failure_reaches_the_oldest(job: &Job) {
    const SIZE: usize = 100 * KIB;
    const USAGE: NcclResult = NcclResult::INVALID_USAGE;
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, SIZE);
            // Only the fifth has a receive with its tag.
            let post = |tag| post_send(&comm, memory.all().tag(if tag == 4 { 104 } else { tag }));
            let mut requests: Vec<_> = (0..8).map(post).collect();
            rank.reach("posted");
            assert_fails(complete(&mut requests[0]), USAGE);
            assert_fails(comm.isend(memory.all()), USAGE);
            rank.wait("failed");
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, SIZE);
            rank.wait("posted");
            let post = |tag| poll(|| comm.irecv(&[memory.span(0..SIZE - 1).tag(tag)]));
            let mut first = post(100).unwrap();
            // The plugin may know of the failure before the last are posted.
            let _others: Vec<_> = (101..108).map_while(|tag| post(tag).ok()).collect();
            assert_fails(complete(&mut first), USAGE);
            assert_fails(comm.irecv(&[memory.all()]), USAGE);
            rank.reach("failed");
        },
    );
}

/// Known fault: operations that complete as cancelled are taken for harmless, and nothing ends.
fn cancelled_operations_fail_the_comm(job: &Job) {
    shorten_deadlines(job);
    job.spawn(|rank| {
        let comm = rank.accept("comm");
        assert_fails(
            Plan::MIXED.count(u64::MAX).receive(&comm),
            NcclResult::REMOTE_ERROR,
        );
    });
    job.set("STRICT_FAIL", "tx_completion:100-:ECANCELED");
    job.run(|rank| {
        let comm = rank.connect("comm");
        assert_fails(
            Plan::MIXED.count(u64::MAX).send(&comm),
            NcclResult::REMOTE_ERROR,
        );
        assert_fails(Plan::BRIEF.send(&comm), NcclResult::REMOTE_ERROR);
    });
}

/// Known fault: threads that read error completions at once share, or reuse, the error's struct.
fn a_burst_of_errors_on_several_threads_is_survived(job: &Job) {
    const PLAN: Plan = Plan::of(60, &[100, 70 * KIB]);
    fn on_threads(body: impl Fn(u64) + Sync) {
        let body = &body;
        std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || body(seed)))));
    }
    job.record();
    job.set(
        "STRICT_FAIL",
        "tx_completion:70-75:EIO,tx_completion:110-112:ECANCELED,rx_completion:60-62",
    );
    job.pair(
        |rank| {
            on_threads(|seed| {
                PLAN.seed(seed)
                    .send(&rank.connect_in(&rank.init(), &seed.to_string()))
                    .unwrap()
            })
        },
        |rank| {
            on_threads(|seed| {
                PLAN.seed(seed)
                    .receive(&rank.accept_in(&rank.init(), &seed.to_string()))
                    .unwrap()
            })
        },
    );
    assert!(job.strict.events("error").unwrap().len() >= 6);
}

fn a_provider_that_says_try_again_is_retried(job: &Job) {
    job.record();
    job.set(
        "STRICT_FAIL",
        "send:1-3:EAGAIN,send:15-40:EAGAIN,write:2-20:EAGAIN,recv:3-9:EAGAIN",
    );
    job.pair(
        |rank| Plan::MIXED.send(&rank.connect("comm")).unwrap(),
        |rank| Plan::MIXED.receive(&rank.accept("comm")).unwrap(),
    );
    assert!(job.strict.events("fault").unwrap().len() >= 20);
}

/// From loading to a checked message, then releasing everything.
fn attempt(rank: &Rank) -> Result<()> {
    let context = rank.load(None).init()?;
    let (sender, receiver) = loopback(&context, 0)?;
    // libfabric reports a failed query as an empty answer, so GPUDirect may be off.
    let on_gpu = context.properties(0)?.supports(PTR_CUDA);
    let kind = if on_gpu { PTR_CUDA } else { PTR_HOST };
    let register = |comm| Memory::register(comm, Buffer::new(MIB).unwrap(), kind);
    let (source, sink) = (register(&sender)?, register(&receiver)?);
    source.write(0, 1, MIB);
    let mut request = poll(|| receiver.irecv(&[sink.all()]))?;
    send(&sender, source.all())?;
    complete(&mut request)?;
    sink.check(0, 1, MIB);
    Ok(())
}

/// Fails the first call of a kind, then the second, and so on until there are no more.
fn fail_each(job: &Job, kind: &str) {
    job.record();
    for nth in 1.. {
        job.allow(scaled(3 * SECOND));
        job.set("STRICT_FAIL", format!("{kind}:{nth}:ENOMEM"));
        job.run(|rank| {
            if let Err(error) = attempt(rank) {
                assert!(error.code().is_some(), "{error}");
                rank.log.assert_warned(&[]);
                attempt(rank).unwrap();
            }
        });
        assert_all_closed(job, nth);
        if job.strict.events("fault").unwrap().len() < nth {
            return assert!(nth > 1, "{kind} is never called");
        }
    }
}

#[track_caller]
fn assert_all_closed(job: &Job, nth: usize) {
    let events = |kind| job.strict.events(kind).unwrap();
    for (opened, closed) in [
        ("fabric", "close_fabric"),
        ("domain", "close_domain"),
        ("endpoint", "close_endpoint"),
        ("register", "deregister"),
    ] {
        assert_eq!(
            events(opened).len(),
            events(closed).len(),
            "{opened} leaks when call {nth} fails"
        );
    }
}

/// Known fault: when the Nth call that opens something fails, the plugin leaks, hangs or stays
/// broken. Here N takes every value.
fn each_setup_call_can_fail(job: &Job) {
    fail_each(job, "setup");
}

/// Known fault: the same for the Nth registration, which may be that of any rail.
fn each_registration_can_fail(job: &Job) {
    fail_each(job, "mr_reg");
}
