//! Steps that scenarios of several topics take.

use std::fmt::Debug;
use std::time::Duration;

use nccl_net_host::{Context, NcclResult, RecvComm, Request, Result, SendComm, Span};
use ofi_blackbox::{Job, Plan, Provider, Rank, Receiver, Sender, complete, finish, poll};

pub const SECOND: Duration = Duration::from_secs(1);
/// Long enough for whatever is under way on loopback to arrive.
pub const MOMENT: Duration = Duration::from_millis(200);

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, code: NcclResult) {
    assert_eq!(result.unwrap_err().code(), Some(code));
}

#[track_caller]
pub fn post_send<'comm>(comm: &'comm SendComm, span: Span) -> Request<'comm> {
    poll(|| comm.isend(span)).unwrap()
}

#[track_caller]
pub fn post_receive<'comm>(comm: &'comm RecvComm, spans: &[Span]) -> Request<'comm> {
    poll(|| comm.irecv(spans)).unwrap()
}

#[track_caller]
pub fn send(comm: &SendComm, span: Span) -> Result<Vec<usize>> {
    complete(&mut poll(|| comm.isend(span))?)
}

#[track_caller]
pub fn receive(comm: &RecvComm, spans: &[Span]) -> Result<Vec<usize>> {
    complete(&mut poll(|| comm.irecv(spans))?)
}

pub fn send_briefly(rank: &Rank) {
    Plan::BRIEF.send(&rank.connect("brief")).unwrap();
}

pub fn receive_briefly(rank: &Rank) {
    Plan::BRIEF.receive(&rank.accept("brief")).unwrap();
}

/// Connects a device to itself on one thread, as NCCL does to probe it.
#[track_caller]
pub fn loopback(context: &Context, device: i32) -> Result<(SendComm, RecvComm)> {
    let (listener, mut handle) = context.listen(device)?;
    let sender = poll(|| context.connect(device, &mut handle))?;
    Ok((sender, poll(|| listener.accept())?))
}

#[track_caller]
pub fn exchange(sender: &SendComm, receiver: &RecvComm, plan: Plan) {
    let (mut sender, mut receiver) = (Sender::new(sender, plan), Receiver::new(receiver, plan));
    finish(&mut [&mut sender, &mut receiver]).unwrap();
}

/// Shows that a communicator works, with no second process.
#[track_caller]
pub fn talk_to_self(context: &Context) {
    let (sender, receiver) = loopback(context, 0).unwrap();
    exchange(&sender, &receiver, Plan::BRIEF);
}

/// How long a killed peer may go unnoticed: 5 s and as much slack. Providers that only answer
/// "try again" leave it to the peer timeout, which this shortens.
pub fn time_to_notice_death(job: &Job) -> Duration {
    let hides_it = matches!(
        job.fabric.provider,
        Provider::Shm | Provider::Strict("verbs")
    ) || ["tcp-rdm", "tcp-sendrecv"].contains(&job.fabric.name.as_str());
    if hides_it {
        job.set_time("OFI_NCCL_PEER_TIMEOUT", 3 * SECOND);
    }
    10 * SECOND
}

/// Has a silent peer draw a warning after half a second and an error after two.
pub fn shorten_deadlines(job: &Job) {
    job.set_time("OFI_NCCL_STALL_WARNING", SECOND / 2);
    job.set_time("OFI_NCCL_PEER_TIMEOUT", 2 * SECOND);
    job.set_time("OFI_NCCL_LINGER", MOMENT);
}

/// The strict provider's NICs on which more than a control message has left, by its record.
pub fn nics_that_carried_bulk(job: &Job) -> Vec<String> {
    let events = ["write", "send"].map(|kind| job.strict.events(kind).unwrap());
    let bulk =
        (events.iter().flatten()).filter(|it| it["len"].parse::<usize>().unwrap() > 64 << 10);
    let nics: std::collections::BTreeSet<_> = bulk.map(|event| event["nic"].clone()).collect();
    nics.into_iter().collect()
}

pub struct TcpSocket {
    /// What a descriptor's link in `/proc` reads.
    pub link: String,
    /// Its port, if it listens on 127.0.0.1.
    pub listens_on: Option<u16>,
}

pub fn tcp_sockets() -> Vec<TcpSocket> {
    const LISTEN: &str = "0A";
    let socket = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let port = fields[1]
            .strip_prefix("0100007F:")
            .filter(|_| fields[3] == LISTEN);
        TcpSocket {
            link: format!("socket:[{}]", fields[9]),
            listens_on: port.map(|port| u16::from_str_radix(port, 16).unwrap()),
        }
    };
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.lines().skip(1).map(socket).collect()
}
