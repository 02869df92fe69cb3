//! Grouped receives, and queues that are full.

use std::collections::VecDeque;

use nccl_net_host::{RecvComm, Request};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    every: [
        each_buffer_gets_its_own_tag,
        a_group_is_done_only_when_all_of_it_has_landed,
        a_comm_holds_32_groups_of_8,
    ],
}

const SLOT: usize = 272 * KIB;

#[derive(Clone, Copy)]
struct Message {
    id: u64,
    tag: i32,
    size: usize,
    offset: usize,
}

/// Both ranks draw the same group, whose buffers are in the `place`-th eight slots.
fn group(number: usize, place: usize, len: usize, sizes: &[usize]) -> Vec<Message> {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let mut tags = [0, 1, 2, 3, 7, 64, 70_000, i32::MAX];
    random.shuffle(&mut tags);
    let message = |position: usize| Message {
        id: (8 * number + position) as u64,
        tag: tags[position],
        size: sizes[random.usize(..sizes.len())],
        offset: (8 * place + position) * SLOT,
    };
    (0..len).map(message).collect()
}

fn post_group<'comm>(comm: &'comm RecvComm, memory: &Memory, group: &[Message]) -> Request<'comm> {
    let span = |it: &Message| memory.span(it.offset..it.offset + SLOT).tag(it.tag);
    post_receive(comm, &group.iter().map(span).collect::<Vec<_>>())
}

#[track_caller]
fn check_group(mut request: Request, memory: &Memory, group: &[Message]) {
    let sizes: Vec<_> = group.iter().map(|message| message.size).collect();
    assert_eq!(complete(&mut request).unwrap(), sizes);
    for message in group {
        memory.check(message.offset, message.id, message.size);
    }
}

impl Message {
    fn load<'memory>(&self, memory: &'memory Memory) -> nccl_net_host::Span<'memory> {
        memory.write(self.offset, self.id, self.size);
        memory
            .span(self.offset..self.offset + self.size)
            .tag(self.tag)
    }
}

/// Known fault: groups of 1 to 8 get mixed up by eager sends and reordered completions.
fn each_buffer_gets_its_own_tag(job: &Job) {
    const GROUPS: usize = 40;
    const WINDOW: usize = 4;
    fn draw(number: usize) -> Vec<Message> {
        group(
            number,
            number % WINDOW,
            1 + number % 8,
            &[0, 5, 900, 8 * KIB, 70 * KIB, SLOT],
        )
    }
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, WINDOW * 8 * SLOT);
            for first in (0..GROUPS).step_by(WINDOW) {
                let mut requests = Vec::new();
                for mut group in (first..first + WINDOW).map(draw) {
                    fastrand::Rng::with_seed(first as u64).shuffle(&mut group);
                    requests.extend(group.iter().map(|it| post_send(&comm, it.load(&memory))));
                }
                requests
                    .iter_mut()
                    .for_each(|it| drop(complete(it).unwrap()));
            }
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, WINDOW * 8 * SLOT);
            let mut requests = VecDeque::new();
            for number in 0..GROUPS + WINDOW {
                if let Some(oldest) = number.checked_sub(WINDOW) {
                    check_group(requests.pop_front().unwrap(), &memory, &draw(oldest));
                }
                if number < GROUPS {
                    requests.push_back(post_group(&comm, &memory, &draw(number)));
                }
            }
        },
    );
}

fn a_group_is_done_only_when_all_of_it_has_landed(job: &Job) {
    fn draw() -> Vec<Message> {
        group(1, 0, 8, &[40, SLOT])
    }
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, 8 * SLOT);
            let mut messages = draw();
            let withheld = messages.remove(3);
            for message in messages {
                send(&comm, message.load(&memory)).unwrap();
            }
            rank.reach("seven");
            rank.wait("unfinished");
            send(&comm, withheld.load(&memory)).unwrap();
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, 8 * SLOT);
            let mut request = post_group(&comm, &memory, &draw());
            until(|| request.test().unwrap() || rank.has("seven"));
            hold(MOMENT / 4, || !request.test().unwrap());
            rank.reach("unfinished");
            check_group(request, &memory, &draw());
        },
    );
}

/// All 256 sends are taken before any receive exists, and then the other way round.
fn a_comm_holds_32_groups_of_8(job: &Job) {
    fn draw(round: usize) -> Vec<Vec<Message>> {
        let one = |place| {
            group(
                32 * round + place,
                place,
                8,
                &[0, 64, 64, 3000, 3000, 66 * KIB],
            )
        };
        (0..32).map(one).collect()
    }
    job.pair(
        |rank| {
            let comm = rank.connect("comm");
            let memory = Memory::new(&comm, 256 * SLOT);
            for round in 0..2 {
                let post = |it: &Message| comm.isend(it.load(&memory)).unwrap().expect("refused");
                let mut requests: Vec<_> = draw(round).concat().iter().map(post).collect();
                rank.reach("sends");
                requests
                    .iter_mut()
                    .for_each(|it| drop(complete(it).unwrap()));
                rank.wait("receives-1");
            }
        },
        |rank| {
            let comm = rank.accept("comm");
            let memory = Memory::new(&comm, 256 * SLOT);
            rank.wait("sends");
            for round in 0..2 {
                let groups = draw(round);
                let requests: Vec<_> = groups
                    .iter()
                    .map(|it| post_group(&comm, &memory, it))
                    .collect();
                rank.reach(&format!("receives-{round}"));
                for (request, group) in requests.into_iter().zip(&groups) {
                    check_group(request, &memory, group);
                }
            }
        },
    );
}
