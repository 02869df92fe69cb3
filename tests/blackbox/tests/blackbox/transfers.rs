//! Single messages: their sizes, their order, and the buffers that they land in.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use nccl_net_host::sys::PTR_HOST;
use nccl_net_host::{Buffer, NcclResult, Span};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    every: [
        every_size_arrives_exactly,
        a_fast_sender_and_a_slow_receiver_stay_in_order,
        empty_messages_touch_nothing,
        the_completion_hint_does_not_carry_over,
        an_oversized_send_is_a_usage_error,
    ],
    most: [communicators_run_on_threads_of_their_own],
    sample: [a_large_message_arrives],
    tcp: [ll_flags_never_precede_their_data],
    strict_sample: [the_providers_size_limit_is_reported_and_kept],
    strict_rails: [every_rail_carries_stripes],
}

/// The sizes lie on both sides of the providers' and the plugin's thresholds.
fn every_size_arrives_exactly(job: &Job) {
    #[rustfmt::skip]
    const SIZES: &[usize] = &[
        0, 1, 7, 8, 31, 32, 33, 127, 128, 129, 192, 193, 1021, 4095, 4096, 4097, 8191, 8192, 8193,
        8928, 8929, 16383, 16384, 16385, 65535, 65536, 65537, 128 * KIB - 1, 128 * KIB,
        256 * KIB - 1, 256 * KIB, 256 * KIB + 1, 512 * KIB, 600 * KIB, 2 * MIB + 5,
    ];
    const PLAN: Plan = Plan::of(2 * SIZES.len() as u64, SIZES).window(4);
    let logs = job.pair(
        |rank| PLAN.send(&rank.connect("comm")).unwrap(),
        |rank| PLAN.receive(&rank.accept("comm")).unwrap(),
    );
    logs.iter().for_each(|log| log.assert_no_warning(&["peer"]));
}

fn a_large_message_arrives(job: &Job) {
    const PLAN: Plan = Plan::of(1, &[48 * MIB + 3]).window(1);
    job.pair(
        |rank| PLAN.send(&rank.connect("comm")).unwrap(),
        |rank| PLAN.receive(&rank.accept("comm")).unwrap(),
    );
}

fn the_providers_size_limit_is_reported_and_kept(job: &Job) {
    job.set("STRICT_MAX_RMA_SIZE", MIB.to_string());
    let log = job.run(|rank| {
        let device = rank.context().properties(0).unwrap();
        assert_eq!([device.max_p2p_bytes, device.max_coll_bytes], [MIB; 2]);
        let (sender, receiver) = loopback(rank.context(), 0).unwrap();
        let memory = Memory::new(&sender, MIB + 1);
        assert_fails(sender.isend(memory.all()), NcclResult::INVALID_ARGUMENT);
        exchange(&sender, &receiver, Plan::of(2, &[MIB]));
    });
    log.assert_warned(&["1048577", "1048576"]);
}

/// Known fault: counters wrap between bursts of small and large messages, or the sender outruns
/// its receiver. The plugin's counters start just short of their wrap.
fn a_fast_sender_and_a_slow_receiver_stay_in_order(job: &Job) {
    const BURSTS: [usize; 150] = {
        let mut sizes = [24; 150];
        (sizes[38], sizes[39], sizes[40], sizes[41]) = (70 * KIB, 6 * KIB, 260 * KIB, 70 * KIB);
        sizes
    };
    const PLAN: Plan = Plan::of(1200, &BURSTS);
    job.pair(
        |rank| PLAN.window(256).send(&rank.connect("comm")).unwrap(),
        |rank| {
            let comm = rank.accept("comm");
            let mut receiver = Receiver::new(&comm, PLAN.window(3));
            for count in [5, 45, 300, 1200] {
                thread::sleep(MOMENT / 8);
                receiver.plan.count = count;
                finish(&mut [&mut receiver]).unwrap();
            }
        },
    );
}

/// Known fault: the pointer or the handle of an empty message is followed.
fn empty_messages_touch_nothing(job: &Job) {
    fn spans(memory: &Memory) -> [Span<'_>; 4] {
        let wild = std::ptr::without_provenance_mut(0x10);
        // SAFETY: an empty transfer uses neither its pointer nor its handle.
        let [unrelated, stray] =
            [memory.raw(), wild].map(|it| unsafe { Span::from_raw(wild, 0, it) });
        [Span::EMPTY, unrelated, stray, memory.span(8..8)]
    }
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, MIB);
            for span in [spans(&memory); 2].concat() {
                assert_eq!(send(&comm, span).unwrap(), [0]);
            }
            Plan::BRIEF.send(&comm).unwrap();
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, MIB);
            memory.write(0, 1, MIB);
            for span in [spans(&memory), [memory.all(); 4]].concat() {
                assert_eq!(receive(&comm, &[span]).unwrap(), [0]);
            }
            memory.check(0, 1, MIB);
            Plan::BRIEF.receive(&comm).unwrap();
        },
    );
}

/// Known fault: a pooled request remembers the optional-completion hint, or follows it as a pointer.
fn the_completion_hint_does_not_carry_over(job: &Job) {
    const PLAN: Plan = Plan::of(100, &[16, 64 * KIB, 0, 150 * KIB]);
    job.pair(
        |rank| PLAN.send(&rank.connect("comm")).unwrap(),
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, 150 * KIB);
            for (id, &size) in (0..PLAN.count).zip(PLAN.sizes.iter().cycle()) {
                let request = poll(|| match id % 3 {
                    0 => comm.irecv(&[memory.all()]),
                    _ => comm.irecv_optional(&[memory.all()]),
                });
                assert_eq!(complete(&mut request.unwrap()).unwrap(), [size]);
                memory.check(0, id, size);
            }
        },
    );
}

/// Known fault: a send overruns a smaller receive, or is cut short in silence.
fn an_oversized_send_is_a_usage_error(job: &Job) {
    const CASES: [(usize, usize); 4] = [(101, 100), (1, 0), (300_001, 300_000), (300_001, 100)];
    let logs = job.pair(
        |rank| {
            let neighbour = rank.connect("neighbour");
            for (size, _) in CASES {
                let comm = rank.connect("comm");
                let memory = Memory::new(&comm, size);
                // An eager send completes before anyone can know, and a later call reports it.
                let outcome = poll(|| send(&comm, memory.all()).map(|_| None::<()>));
                assert_fails(outcome, NcclResult::INVALID_USAGE);
                Plan::BRIEF.send(&neighbour).unwrap();
            }
        },
        |rank| {
            let neighbour = rank.accept("neighbour");
            for (size, capacity) in CASES {
                let comm = rank.accept("comm");
                let memory = Memory::new(&comm, size);
                memory.write(capacity, 1, size - capacity);
                let outcome = receive(&comm, &[memory.span(0..capacity)]);
                assert_fails(outcome, NcclResult::INVALID_USAGE);
                Plan::BRIEF.receive(&neighbour).unwrap();
                memory.check(capacity, 1, size - capacity);
            }
        },
    );
    for log in logs {
        for (size, capacity) in CASES {
            log.assert_warned(&[&format!(" {size} bytes"), &format!(" {capacity} bytes")]);
        }
    }
}

fn communicators_run_on_threads_of_their_own(job: &Job) {
    fn communicate(rank: &Rank) {
        let one = |seed: u64| {
            let context = rank.init();
            let name = |to: usize| format!("{seed}-to-{to}");
            let (listener, handle) = context.listen(0).unwrap();
            rank.post_handle(&name(rank.index), &handle);
            let sender = rank.connect_in(&context, &name(1 - rank.index));
            let receiver = poll(|| listener.accept()).unwrap();
            exchange(&sender, &receiver, Plan::BRIEF.seed(seed).count(20));
        };
        thread::scope(|scope| (0..6).for_each(|seed| drop(scope.spawn(move || one(seed)))));
    }
    job.pair(communicate, communicate);
}

/// Known fault: the GPU sees an LL flag before its data. A thread stands in for the GPU, and
/// watches for an 8-byte word whose halves come from different messages.
fn ll_flags_never_precede_their_data(job: &Job) {
    const SIZE: usize = 64 * KIB;
    const ROUNDS: u8 = 200;
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, SIZE);
            for round in 1..=ROUNDS {
                memory.buffer.fill(round);
                send(&comm, memory.all()).unwrap();
            }
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::register(&comm, Buffer::new(SIZE).unwrap(), PTR_HOST).unwrap();
            // SAFETY: the buffer is aligned to a page, and outlives the slice.
            let words: &[AtomicU64] =
                unsafe { std::slice::from_raw_parts(memory.buffer.as_ptr().cast(), SIZE / 8) };
            let whole_and_final = |word: &AtomicU64| {
                let bytes = word.load(Ordering::Relaxed).to_ne_bytes();
                assert_eq!(bytes, [bytes[0]; 8], "a torn word");
                usize::from(bytes[0] == ROUNDS)
            };
            thread::scope(|scope| {
                scope.spawn(|| {
                    while words.iter().map(whole_and_final).sum::<usize>() < words.len() {
                        thread::yield_now();
                    }
                });
                for round in 1..=ROUNDS {
                    // Releases of NCCL before 2.24 give no hint.
                    let request = poll(|| match round % 2 {
                        0 => comm.irecv(&[memory.all()]),
                        _ => comm.irecv_optional(&[memory.all()]),
                    });
                    complete(&mut request.unwrap()).unwrap();
                }
            });
        },
    );
}

fn every_rail_carries_stripes(job: &Job) {
    const PLAN: Plan = Plan::of(16, &[MIB]);
    job.record();
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            // Rails come up one by one, and the first carries everything meanwhile.
            for _ in 0..2 {
                PLAN.send(&comm).unwrap();
                thread::sleep(MOMENT);
            }
        },
        |rank| {
            let comm = rank.accept("comm");
            (0..2).for_each(|_| PLAN.receive(&comm).unwrap());
        },
    );
    assert_eq!(nics_that_carried_bulk(job).len(), job.fabric.rails);
}
