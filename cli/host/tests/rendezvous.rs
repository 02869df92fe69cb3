use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use nccl_net_host::rendezvous::{Error, Rendezvous, Result};

const PATIENT: Duration = Duration::from_secs(30);

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Runs `body` as each of `ranks` ranks.
fn group<T: Send>(ranks: usize, body: impl Fn(Rendezvous) -> T + Sync) -> Vec<T> {
    let (listener, address) = listen();
    let body = &body;
    thread::scope(|scope| {
        let join = |rank| {
            scope.spawn(move || body(Rendezvous::join(address, rank, ranks, PATIENT).unwrap()))
        };
        let others: Vec<_> = (1..ranks).map(join).collect();
        let first = body(Rendezvous::host(listener, ranks, PATIENT).unwrap());
        [first]
            .into_iter()
            .chain(others.into_iter().map(|rank| rank.join().unwrap()))
            .collect()
    })
}

#[test]
fn all_gather_orders_contributions_of_any_length() {
    let part = |rank: usize| vec![rank as u8; rank * 300_000];
    for all in group(4, |mut group| {
        group.all_gather(&part(group.rank())).unwrap()
    }) {
        assert!(all == (0..4).map(part).collect::<Vec<_>>());
    }
}

#[test]
fn every_rank_learns_who_left() {
    let outcomes = group(3, |mut group| {
        (group.rank() != 2).then(|| group.barrier().unwrap_err().to_string())
    });
    assert_eq!(
        outcomes.into_iter().flatten().collect::<Vec<_>>(),
        ["rank 2 is gone"; 2]
    );
}

#[test]
fn an_abort_reaches_ranks_that_only_check() {
    let causes = group(3, |mut group| -> Result<()> {
        if group.rank() == 1 {
            group.abort("out of luck");
            group.barrier()?;
        }
        loop {
            group.check()?;
            thread::yield_now();
        }
    });
    for cause in causes {
        assert_eq!(cause.unwrap_err().to_string(), "out of luck");
    }
}

#[test]
fn absent_ranks_are_named() {
    let error = Rendezvous::host(listen().0, 3, Duration::from_millis(20)).unwrap_err();
    assert!(matches!(error, Error::Absent { missing, .. } if missing == [1, 2]));
}

#[test]
fn a_rank_of_another_job_is_refused() {
    let (listener, address) = listen();
    let misfit = thread::spawn(move || Rendezvous::join(address, 1, 5, PATIENT));
    let error = Rendezvous::host(listener, 2, PATIENT).unwrap_err();
    assert!(matches!(
        error,
        Error::Misfit {
            rank: 1,
            of: 5,
            ranks: 2
        }
    ));
    assert!(misfit.join().unwrap().is_err());
}

#[test]
fn stray_connections_hold_nobody_up() {
    let (listener, address) = listen();
    let _silent = TcpStream::connect(address).unwrap();
    let mut chatty = TcpStream::connect(address).unwrap();
    chatty.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    let other = thread::spawn(move || Rendezvous::join(address, 1, 2, PATIENT));
    assert_eq!(Rendezvous::host(listener, 2, PATIENT).unwrap().ranks(), 2);
    assert_eq!(other.join().unwrap().unwrap().rank(), 1);
}
