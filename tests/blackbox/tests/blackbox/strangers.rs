//! Bytes from somebody who has no handle, sent to the ports that our own ranks listen on.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    tcp: [random_bytes_leave_running_comms_unharmed],
}

/// The ports of 127.0.0.1 on which the rank itself holds a listening socket.
fn listening_ports(rank: &Process) -> Vec<u16> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.pid)).unwrap();
    let targets: Vec<_> = descriptors
        .filter_map(|it| fs::read_link(it.ok()?.path()).ok())
        .collect();
    let is_its_own = |socket: &TcpSocket| targets.contains(&socket.link.clone().into());
    let sockets = tcp_sockets().into_iter().filter(is_its_own);
    sockets.filter_map(|socket| socket.listens_on).collect()
}

fn random_bytes_leave_running_comms_unharmed(job: &Job) {
    let stream = Stream::start(job, None);
    let mut random = fastrand::Rng::with_seed(1);
    let mut lingering = Vec::new();
    for rank in [&stream.sender, &stream.receiver] {
        let ports = listening_ports(rank);
        assert!(!ports.is_empty());
        for port in ports {
            for len in [0, 1, 7, 16, 24, 64, 300, 5000, 70_000].repeat(2) {
                let mut bytes = vec![0; len];
                random.fill(&mut bytes);
                let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                socket.set_write_timeout(Some(MOMENT)).unwrap();
                // The provider may hang up at any point.
                let _ = socket.write(&bytes);
                lingering.extend(random.bool().then_some(socket));
            }
            stream.flows_within(10 * SECOND);
        }
    }
    stream
        .finish()
        .iter()
        .for_each(|log| log.assert_no_warning(&["peer"]));
}
