//! A request between the thread that polls and the one that tests. loom reports any two accesses to
//! a `Cell` that nothing orders.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use crate::atomic::check_and_weaken;
use crate::status::{Outcome, Status};

#[derive(Default)]
struct Request {
    status: Status,
    /// Stands for the buffers, which only the request's present owner may touch.
    memory: Cell<u8>,
}

/// Begins a request, and has another thread go on with it.
fn begin(count: usize, other: fn(&Request)) -> Rc<Request> {
    let request = Rc::new(Request::default());
    request.status.begin(count);
    let theirs = request.clone();
    thread::spawn(move || other(&theirs));
    request
}

impl Request {
    /// Tests until it is not pending. Returns the sizes, and then their sum, the rails and the memory.
    fn complete(&self) -> (Outcome, Vec<u32>) {
        loop {
            let (mut sizes, mut rest) = (Vec::new(), Vec::new());
            let outcome = self.status.collect(
                |position, size| sizes.insert(position, size),
                |total, rails| rest.extend([total, rails.into(), self.memory.get().into()]),
            );
            match outcome {
                Outcome::Pending => thread::yield_now(),
                _ => return (outcome, [sizes, rest].concat()),
            }
        }
    }
}

fn a_done_group_shows_every_size_and_byte() {
    let request = begin(2, |request| {
        request.status.finish(1, 20, 0b10);
        request.memory.set(7);
        request.status.finish(0, 10, 0b01);
    });
    let (outcome, found) = request.complete();
    assert!(matches!(outcome, Outcome::Done));
    assert_eq!(found, [10, 20, 30, 0b11, 7]);
    assert!(!request.status.is_pending());
    assert!(matches!(request.complete().0, Outcome::Free));
}

fn a_failed_request_gives_its_memory_back() {
    let request = begin(2, |request| {
        request.status.finish(0, 10, 0);
        request.memory.set(7);
        request.status.fail();
    });
    assert!(matches!(request.complete().0, Outcome::Failed));
    assert_eq!(request.memory.get(), 7);
}

fn a_request_is_reused_only_when_its_tester_is_through() {
    let request = begin(1, |request| {
        request.status.finish(0, 10, 0b01);
        while !request.status.is_free() {
            thread::yield_now();
        }
        request.memory.set(7);
        request.status.begin(2);
        request.status.finish(0, 99, 0b10);
    });
    assert_eq!(request.complete().1, [10, 10, 0b01, 0]);
}

#[test]
fn a_request_changes_hands_whole_and_each_ordering_is_needed() {
    const MODELS: &[fn()] = &[
        a_done_group_shows_every_size_and_byte,
        a_failed_request_gives_its_memory_back,
        a_request_is_reused_only_when_its_tester_is_through,
    ];
    check_and_weaken(MODELS, 5);
}
