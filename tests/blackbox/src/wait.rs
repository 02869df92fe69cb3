//! Waiting with a deadline, and without starving the other processes.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use nccl_net_host::{Request, Result};

/// How long a rank waits for any one thing before it counts as hung. The plugin's default
/// peer timeout comes first.
pub(crate) const PATIENCE: Duration = Duration::from_secs(70);

pub fn under_valgrind() -> bool {
    static ASKED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("BLACKBOX_VALGRIND").is_some());
    *ASKED
}

/// `duration`, stretched where valgrind slows everything down.
pub fn scaled(duration: Duration) -> Duration {
    duration * if under_valgrind() { 5 } else { 1 }
}

/// A stretch of attempts that got nowhere.
#[derive(Default)]
pub(crate) struct Idle {
    attempts: u32,
    since: Option<Instant>,
}

impl Idle {
    #[track_caller]
    pub fn pause(&mut self) {
        self.attempts += 1;
        if self.attempts < 20 {
            return thread::yield_now();
        }
        let idle = self.since.get_or_insert_with(Instant::now).elapsed();
        assert!(idle < scaled(PATIENCE), "nothing has happened for {idle:?}");
        thread::sleep((idle / 8).clamp(Duration::from_micros(20), Duration::from_millis(5)));
    }
}

/// Repeats a call for as long as it answers "not yet".
#[track_caller]
pub fn poll<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut idle = Idle::default();
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None => idle.pause(),
        }
    }
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    poll(|| Ok(holds().then_some(()))).unwrap();
}

/// Tests a request until it is done, and returns the size of each buffer.
#[track_caller]
pub fn complete(request: &mut Request) -> Result<Vec<usize>> {
    poll(|| Ok(request.test()?.then_some(())))?;
    Ok(request.sizes().iter().map(|&size| size as usize).collect())
}

/// Asserts that something stays true for a while.
#[track_caller]
pub fn hold(duration: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < duration {
        assert!(holds(), "it held for only {:?}", start.elapsed());
        thread::sleep(Duration::from_millis(1));
    }
}
