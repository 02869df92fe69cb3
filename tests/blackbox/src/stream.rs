//! Checked traffic that runs between two ranks until it is stopped, as a ground for faults.

use std::time::Duration;

use nccl_net_host::{Error, NcclResult};

use crate::{Flow, Job, KIB, Log, Network, Plan, Process, Rank, Receiver, Sender, finish, pump};

const PLAN: Plan = Plan::of(u64::MAX, &[64, 520 * KIB, 0, 5 * KIB, 130 * KIB + 3]);
/// Keeps the stream from taking a whole core.
const PACE: Duration = Duration::from_micros(500);

pub struct Stream<'job> {
    job: &'job Job,
    pub sender: Process<'job>,
    pub receiver: Process<'job>,
}

impl<'job> Stream<'job> {
    /// Traffic leaves a failed rail within 1 s. The rest is slack for a busy machine.
    pub const FAILOVER: Duration = Duration::from_secs(6);
    /// A rail that has recovered is back within 10 s.
    pub const RETURN: Duration = Duration::from_secs(20);

    /// Returns once messages flow, from `a` to `b` if there is a network.
    #[track_caller]
    pub fn start(job: &'job Job, network: Option<&Network>) -> Self {
        let stream = Self {
            job,
            sender: job.spawn_on(network.map(|it| &it.a), send),
            receiver: job.spawn_on(network.map(|it| &it.b), receive),
        };
        job.wait("received");
        stream.flows_within(Duration::from_secs(30));
        stream
    }

    pub fn received(&self) -> u64 {
        self.job.read("received")
    }

    /// Waits for more messages than can have been under way already.
    #[track_caller]
    pub fn flows_within(&self, limit: Duration) -> Duration {
        let goal = self.received() + 4 * PLAN.window as u64;
        self.job.within(limit, || {
            self.assert_sound();
            self.received() >= goal
        })
    }

    /// Whether either end has logged `words` at `level`.
    pub fn logged(&self, level: &str, words: &[&str]) -> bool {
        let ends = [&self.sender, &self.receiver];
        ends.iter()
            .any(|end| !end.log.lines(level, words).is_empty())
    }

    /// Waits for traffic to go on without `rail`, and for the warning that names it.
    #[track_caller]
    pub fn await_failover(&self, rail: usize) {
        self.flows_within(Self::FAILOVER);
        let named = format!("rail {rail} to peer");
        (self.job).within(Self::FAILOVER, || self.logged("WARN", &[&named, "failed"]));
        self.flows_within(Self::FAILOVER);
    }

    #[track_caller]
    pub fn await_return(&self, rail: usize) -> Duration {
        let named = format!("rail {rail} reaches");
        (self.job).within(Self::RETURN, || self.logged("INFO", &[&named, "again"]))
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        let failures = [&self.sender, &self.receiver].map(|rank| self.failure(rank));
        assert_eq!(failures, [None; 2], "NCCL was given an error");
    }

    /// The error that the plugin has returned to this end.
    pub fn failure(&self, rank: &Process) -> Option<NcclResult> {
        let note = format!("failure-{}", rank.index);
        (self.job.has(&note)).then(|| NcclResult(self.job.read(&note)))
    }

    /// Waits for this end to get a remote error, and then to close everything and exit.
    #[track_caller]
    pub fn fails_within(&self, rank: &Process, limit: Duration) -> Duration {
        let waited = self.job.within(limit, || self.failure(rank).is_some());
        assert_eq!(self.failure(rank), Some(NcclResult::REMOTE_ERROR));
        rank.finish();
        waited
    }

    /// Stops sending. Everything that was sent must then arrive, exactly once.
    #[track_caller]
    pub fn finish(&self) -> [Log; 2] {
        self.job.reach("stop");
        let logs = [self.sender.finish(), self.receiver.finish()];
        self.assert_sound();
        logs
    }
}

fn report(rank: &Rank, error: Error) {
    let code = error.code().unwrap_or_else(|| panic!("{error}"));
    rank.post(&format!("failure-{}", rank.index), code.0);
}

fn send(rank: &Rank) {
    let comm = rank.connect("stream");
    let mut sender = Sender::new(&comm, PLAN);
    let stopped = || {
        std::thread::sleep(PACE);
        rank.has("stop")
    };
    // An error is reported before the memory and the comm are released, which may linger.
    if let Err(error) = pump(&mut [&mut sender], stopped) {
        return report(rank, error);
    }
    // The receiver has posted at most a window beyond what has been sent.
    sender.plan.count = sender.posted + 2 * PLAN.window as u64;
    rank.post("count", sender.plan.count);
    finish(&mut [&mut sender]).unwrap();
}

fn receive(rank: &Rank) {
    let comm = rank.accept("stream");
    let mut receiver = Receiver::new(&comm, PLAN);
    while !receiver.is_finished() {
        rank.post("received", receiver.done);
        if rank.has("count") {
            receiver.plan.count = rank.read("count");
        }
        if let Err(error) = crate::poll(|| Ok(receiver.step()?.then_some(()))) {
            return report(rank, error);
        }
    }
}
