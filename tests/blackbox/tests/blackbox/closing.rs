//! Closing ends in bounded time, and loses nothing that was reported sent.

use std::time::{Duration, Instant};

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    every: [completed_sends_outlive_their_sender, both_sides_close_at_every_stage],
    most: [close_does_not_wait_for_a_stopped_peer, close_does_not_wait_for_a_dead_peer],
    eager_sample: [silent_peers_share_one_linger],
}

/// Known fault: sends that completed are lost because the sender closed or exited at once, while
/// the receiver was late.
fn completed_sends_outlive_their_sender(job: &Job) {
    const PLAN: Plan = Plan::of(16, &[200 * KIB, 8, 4 * KIB, 0, 7 * KIB, 100, 100, 100]);
    const SMALL: Plan = Plan::of(8, &[3 * KIB]).seed(1);
    let receiver = job.spawn(|rank| {
        for _ in 0..2 {
            let comm = rank.accept("comm");
            PLAN.receive(&comm).unwrap();
            // Eager sends complete, and their sender is gone, before any of this.
            std::thread::sleep(MOMENT);
            SMALL.receive(&comm).unwrap();
        }
    });
    job.run(|rank| {
        let comm = rank.connect("comm");
        [PLAN, SMALL]
            .iter()
            .for_each(|plan| plan.send(&comm).unwrap());
    });
    job.run(|rank| {
        let comm = rank.connect("comm");
        PLAN.send(&comm).unwrap();
        let mut sender = Sender::new(&comm, SMALL);
        finish(&mut [&mut sender]).unwrap();
        std::process::exit(0);
    });
    receiver.finish();
}

/// Known fault: two sides that close at once wait for each other. Each round goes one call further.
fn both_sides_close_at_every_stage(job: &Job) {
    const STAGES: usize = 12;
    const PAUSE: Duration = Duration::from_micros(300);
    job.pair(
        |rank| {
            for calls in 0..STAGES {
                let context = rank.init();
                let mut handle = rank.take_handle(&calls.to_string());
                let mut attempts = (0..calls).map_while(|_| {
                    std::thread::sleep(PAUSE);
                    context.connect(0, &mut handle).ok()
                });
                if let Some(comm) = attempts.find_map(|comm| comm) {
                    // The peer may have closed already.
                    let _ = Sender::new(&comm, Plan::BRIEF).step();
                    comm.close().unwrap();
                }
                context.finalize().unwrap();
                rank.reach(&format!("closed-{calls}"));
            }
            send_briefly(rank);
        },
        |rank| {
            for calls in 0..STAGES {
                let (listener, handle) = rank.context().listen(0).unwrap();
                rank.post_handle(&calls.to_string(), &handle);
                until(|| !rank.has(&calls.to_string()));
                let accepted = (0..calls).find_map(|_| {
                    std::thread::sleep(PAUSE);
                    listener.accept().unwrap()
                });
                listener.close().unwrap();
                if let Some(comm) = accepted {
                    let _ = Receiver::new(&comm, Plan::BRIEF).step();
                    comm.close().unwrap();
                }
                rank.wait(&format!("closed-{calls}"));
            }
            receive_briefly(rank);
        },
    );
}

/// Known fault: closing waits for a peer that is stopped.
fn close_does_not_wait_for_a_stopped_peer(job: &Job) {
    close_at_every_stage(job, |peer| peer.stop());
}

/// Known fault: closing waits for a peer that is dead.
fn close_does_not_wait_for_a_dead_peer(job: &Job) {
    close_at_every_stage(job, |peer| peer.kill());
}

/// The peer timeout stays at a minute, so only the linger can end the wait.
fn close_at_every_stage(job: &Job, silence: fn(&Process)) {
    job.set_time("OFI_NCCL_LINGER", MOMENT);
    let peer = job.spawn(|rank| {
        let (_unanswered, handle) = rank.context().listen(0).unwrap();
        rank.post_handle("unanswered", &handle);
        let comms = (
            rank.accept("idle"),
            rank.accept("sending"),
            rank.connect("receiving"),
        );
        let _unaccepted = rank.connect("unaccepted");
        Plan::BRIEF.receive(&comms.1).unwrap();
        let mut receiver = Receiver::new(&comms.1, Plan::MIXED);
        receiver.post().unwrap();
        rank.reach("ready");
        rank.park()
    });
    let closer = job.spawn(|rank| {
        let context = rank.init();
        let (unaccepted, handle) = context.listen(0).unwrap();
        rank.post_handle("unaccepted", &handle);
        let [idle, sending] = ["idle", "sending"].map(|name| rank.connect_in(&context, name));
        let receiving = rank.accept_in(&context, "receiving");
        Plan::BRIEF.send(&sending).unwrap();
        rank.reach("sent");
        rank.wait("silenced");
        // Any of these may already find the peer gone.
        let _ = context.connect(0, &mut rank.take_handle("unanswered"));
        let _ = Sender::new(&sending, Plan::MIXED).step();
        let _ = Receiver::new(&receiving, Plan::MIXED).step();
        unaccepted.close().unwrap();
        idle.close().unwrap();
        sending.close().unwrap();
        receiving.close().unwrap();
        context.finalize().unwrap();
        rank.reach("closed");
    });
    job.wait("ready");
    job.wait("sent");
    silence(&peer);
    job.reach("silenced");
    job.within(10 * SECOND, || job.has("closed"));
    closer.finish();
}

/// Each peer owes an acknowledgement, so waiting for them in turn would take a linger for each.
fn silent_peers_share_one_linger(job: &Job) {
    const PEERS: usize = 5;
    const LINGER: Duration = SECOND;
    job.set_time("OFI_NCCL_LINGER", LINGER);
    let peers = [(); PEERS].map(|()| {
        job.spawn(|rank| {
            let _comm = rank.accept(&format!("comm-{}", rank.index));
            rank.park()
        })
    });
    let closer = job.spawn(|rank| {
        let context = rank.init();
        let connect = |peer| rank.connect_in(&context, &format!("comm-{peer}"));
        let comms: Vec<_> = (0..PEERS).map(connect).collect();
        rank.reach("connected");
        rank.wait("silenced");
        for comm in &comms {
            Plan::of(1, &[8]).send(comm).unwrap();
        }
        let start = Instant::now();
        comms.into_iter().for_each(|comm| comm.close().unwrap());
        context.finalize().unwrap();
        let lingers = start.elapsed().div_duration_f32(scaled(LINGER));
        assert!((0.5..3.0).contains(&lingers), "closed in {lingers} lingers");
    });
    job.wait("connected");
    peers.iter().for_each(Process::stop);
    job.reach("silenced");
    closer.finish();
}
