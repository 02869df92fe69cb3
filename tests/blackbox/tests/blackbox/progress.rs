//! Nobody waits for a call that NCCL will not make, or for somebody else's receive.

use std::collections::VecDeque;

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    every: [
        retrying_a_refused_send_drives_the_others,
        a_side_that_is_done_need_not_call_again,
    ],
    most: [unreceived_sends_block_nobody_else],
}

/// Known fault: a refused `isend` makes no progress, though it is the only call that NCCL makes.
fn retrying_a_refused_send_drives_the_others(job: &Job) {
    const SIZE: usize = 66 * KIB;
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, SIZE);
            memory.write(0, 1, SIZE);
            let accepted = std::iter::from_fn(|| comm.isend(memory.all()).unwrap());
            let mut requests: VecDeque<_> = accepted.take(1000).collect();
            assert_eq!(requests.len(), 256);
            rank.reach("full");
            until(|| {
                requests.extend(comm.isend(memory.all()).unwrap());
                rank.has("received")
            });
            requests
                .range_mut(..256)
                .for_each(|it| drop(complete(it).unwrap()));
            rank.reach("done");
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, 32 * SIZE);
            rank.wait("full");
            for _ in 0..8 {
                let post =
                    |slot| post_receive(&comm, &[memory.span(slot * SIZE..(slot + 1) * SIZE)]);
                for (slot, mut request) in (0..32).map(post).enumerate().collect::<Vec<_>>() {
                    assert_eq!(complete(&mut request).unwrap(), [SIZE]);
                    memory.check(slot * SIZE, 1, SIZE);
                }
            }
            rank.reach("received");
            rank.wait("done");
        },
    );
}

/// Known fault: the peer still needs something from a side whose last request is done.
fn a_side_that_is_done_need_not_call_again(job: &Job) {
    const PLANS: [Plan; 3] = [
        Plan::of(1, &[8]),
        Plan::of(8, &[60 * KIB]),
        Plan::of(1, &[2 * MIB]),
    ];
    fn each_plan<T>(rank: &Rank, mut transfer: impl FnMut(Plan) -> T) {
        for (round, plan) in PLANS.into_iter().enumerate() {
            // Deregistering would be a call.
            let _registered = transfer(plan);
            rank.reach(&format!("{round}-{}", rank.index));
            rank.wait(&format!("{round}-{}", 1 - rank.index));
        }
    }
    fn finished<F: Flow>(mut flow: F) -> F {
        finish(&mut [&mut flow]).unwrap();
        flow
    }
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            each_plan(rank, |plan| finished(Sender::new(&comm, plan)));
        },
        |rank| {
            let comm = rank.accept("comm");
            each_plan(rank, |plan| finished(Receiver::new(&comm, plan)));
        },
    );
}

/// Known fault: sends that nobody receives yet stall the other connections to that peer, or pile
/// up in its memory. Each of the eight streams here would send for ever.
fn unreceived_sends_block_nobody_else(job: &Job) {
    const SIZES: [&[usize]; 4] = [&[7 * KIB], &[60 * KIB], &[7 * KIB], &[200 * KIB]];
    fn held(index: usize) -> Plan {
        Plan::of(u64::MAX, SIZES[index % 4])
            .seed(index as u64)
            .window(16)
    }
    job.pair(
        |rank| {
            let free = rank.connect("free");
            let comms: Vec<_> = (0..8)
                .map(|it| rank.connect(&format!("held-{it}")))
                .collect();
            Plan::MIXED.send(&free).unwrap();
            rank.wait("measured");
            let mut senders: Vec<_> = (0..8).map(|it| Sender::new(&comms[it], held(it))).collect();
            for sender in &mut senders {
                while sender.step().unwrap() {}
            }
            Plan::MIXED.send(&free).unwrap();
            for (index, sender) in senders.iter_mut().enumerate() {
                while sender.step().unwrap() {}
                sender.plan.count = sender.posted;
                rank.post(&format!("count-{index}"), sender.posted);
            }
            for sender in &mut senders {
                finish(&mut [sender]).unwrap();
            }
        },
        |rank| {
            let free = rank.accept("free");
            let comms: Vec<_> = (0..8)
                .map(|it| rank.accept(&format!("held-{it}")))
                .collect();
            Plan::MIXED.receive(&free).unwrap();
            let before = Usage::now();
            rank.reach("measured");
            Plan::MIXED.receive(&free).unwrap();
            rank.wait("count-7");
            let grown = Usage::now().resident.saturating_sub(before.resident);
            assert!(
                grown < 64 * MIB || under_valgrind(),
                "grew by {grown} bytes"
            );
            for (index, comm) in comms.iter().enumerate() {
                let count = rank.read(&format!("count-{index}"));
                held(index).count(count).receive(comm).unwrap();
            }
        },
    );
}
