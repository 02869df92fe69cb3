//! Real faults between two network namespaces with two rails, under checked traffic.

use std::thread::sleep;

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    tcp_links: [
        a_link_that_goes_down_is_left_and_taken_back,
        a_rail_that_drops_packets_is_left_and_taken_back,
        a_partition_is_an_error_on_both_sides,
        a_killed_host_is_reported,
        a_stopped_host_is_reported,
    ],
    plain_tcp: [a_slow_rail_is_not_taken_for_dead, a_brief_partition_is_survived],
}

fn start<'job>(job: &'job Job, network: &Network) -> Stream<'job> {
    let stream = Stream::start(job, Some(network));
    job.until(|| {
        ["a0", "a1"]
            .iter()
            .all(|rail| network.a.bytes_sent(rail) > MIB)
    });
    stream
}

/// Loses rail 0, regains it, and then shows that it can carry everything.
fn lose_and_regain(job: &Job, set_working: fn(&Network, usize, bool)) {
    let network = Network::new(2);
    let stream = start(job, &network);
    set_working(&network, 0, false);
    stream.await_failover(0);
    set_working(&network, 0, true);
    stream.await_return(0);
    set_working(&network, 1, false);
    stream.await_failover(1);
    stream.finish();
}

fn a_link_that_goes_down_is_left_and_taken_back(job: &Job) {
    lose_and_regain(job, |network, rail, working| {
        let state = if working { "up" } else { "down" };
        network.a.run(&format!("ip link set dev a{rail} {state}"));
    });
}

fn a_rail_that_drops_packets_is_left_and_taken_back(job: &Job) {
    lose_and_regain(job, |network, rail, working| match working {
        true => network.pass_packets(rail),
        false => network.drop_packets(rail),
    });
}

fn a_partition_is_an_error_on_both_sides(job: &Job) {
    shorten_deadlines(job);
    let network = Network::new(2);
    let stream = start(job, &network);
    (0..2).for_each(|rail| network.drop_packets(rail));
    for (rank, peer) in [
        (&stream.sender, &stream.receiver),
        (&stream.receiver, &stream.sender),
    ] {
        stream.fails_within(rank, 10 * SECOND);
        rank.log
            .assert_warned(&[&peer.name(), "10.0.0.", "10.0.1."]);
    }
}

fn a_brief_partition_is_survived(job: &Job) {
    let network = Network::new(2);
    let stream = start(job, &network);
    (0..2).for_each(|rail| network.drop_packets(rail));
    sleep(2 * SECOND);
    (0..2).for_each(|rail| network.pass_packets(rail));
    stream.flows_within(Stream::RETURN);
    stream.finish();
}

fn a_killed_host_is_reported(job: &Job) {
    let limit = time_to_notice_death(job);
    let network = Network::new(2);
    let stream = start(job, &network);
    stream.sender.kill();
    stream.fails_within(&stream.receiver, limit);
    let words = [&stream.sender.name(), "device 0", "rail 0", "10.0.0.1"];
    stream.receiver.log.assert_warned(&words);
}

fn a_stopped_host_is_reported(job: &Job) {
    shorten_deadlines(job);
    let network = Network::new(2);
    let stream = start(job, &network);
    stream.receiver.stop();
    stream.fails_within(&stream.sender, 10 * SECOND);
    let words = [&stream.receiver.name(), "OFI_NCCL_PEER_TIMEOUT", "send(s)"];
    stream.sender.log.assert_warned(&words);
}

/// Rail 0 drops to a fortieth of the other's rate, with a long queue.
fn a_slow_rail_is_not_taken_for_dead(job: &Job) {
    let network = Network::new(2);
    (0..2).for_each(|rail| network.shape(rail, 400));
    let stream = start(job, &network);
    network.shape(0, 10);
    sleep(3 * SECOND);
    stream.flows_within(20 * SECOND);
    stream
        .finish()
        .iter()
        .for_each(|log| log.assert_no_warning(&["failed"]));
}
