//! Settings as `init` reads them, and what it logs.

use nccl_net_host::log::{Capture, INFO, INIT};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    most: [one_line_sums_up_the_choice],
    plain_tcp: [
        a_bad_value_fails_init_and_says_what_it_takes,
        values_may_be_typed_loosely,
        unknown_and_obsolete_names_are_reported,
        nothing_is_written_past_the_logger,
    ],
}

fn one_line_sums_up_the_choice(job: &Job) {
    job.run(|rank| {
        let capture = Capture::start();
        rank.context();
        let mut lines = capture.lines();
        assert!(
            lines.iter().all(|line| line.text.starts_with("NET/OFI ")),
            "{lines:#?}"
        );
        // NCCL shows only what is flagged INIT, unless it is told otherwise.
        lines.retain(|it| {
            it.level == INFO
                && it.flags & INIT != 0
                && it.text.contains("GPUDirect")
                && it.text.contains("rail")
        });
        assert_eq!(lines.len(), 1, "{lines:#?}");
        rank.post("summary", &lines[0].text);
    });
    let summary: String = job.read("summary");
    let provider = job.fabric.name.split('-').next().unwrap();
    let gpudirect = if job.fabric.gpudirect {
        "GPUDirect on"
    } else {
        "GPUDirect off"
    };
    for word in [provider, &format!("{} rail", job.fabric.rails), gpudirect] {
        assert!(summary.contains(word), "no {word:?} in {summary}");
    }
    assert!(
        summary.contains("RDMA") || summary.contains("SENDRECV"),
        "{summary}"
    );
}

fn a_bad_value_fails_init_and_says_what_it_takes(job: &Job) {
    for (name, value, takes) in [
        ("OFI_NCCL_PROTOCOL", "%s%n", "RDMA or SENDRECV"),
        ("OFI_NCCL_FORCE_NUM_RAILS", "9", "0 to 8"),
        ("OFI_NCCL_PEER_TIMEOUT", "soon", "a time"),
    ] {
        job.set(name, value);
        let log = job.run(|rank| assert!(rank.load(None).init().unwrap_err().code().is_some()));
        job.unset(name);
        assert_eq!(log.warnings(&[]).len(), 1);
        log.assert_warned(&[name, value, takes]);
    }
}

fn values_may_be_typed_loosely(job: &Job) {
    job.set("OFI_NCCL_PROTOCOL", " rdma ");
    job.set("OFI_NCCL_EAGER_MAX_SIZE", "2 KiB");
    job.set("OFI_NCCL_MR_CACHE_DISABLE", "Yes");
    job.set("OFI_NCCL_NET_SPEED", "\"12345\"");
    job.set("OFI_NCCL_NET_LATENCY", "17");
    job.set("OFI_NCCL_NIC_DUP_CONNS", "3");
    job.set("OFI_NCCL_LINGER", "");
    let log = job.run(|rank| {
        let context = rank.context();
        assert_eq!(context.devices().unwrap(), 3);
        let [first, last] = [0, 2].map(|device| context.properties(device).unwrap());
        assert_eq!((last.speed, last.latency), (12345, 17.0));
        assert_ne!(first.name, last.name);

        // Only an eager send completes without its receive.
        let (sender, _receiver) = loopback(context, 2).unwrap();
        let memory = Memory::new(&sender, 4 * KIB);
        send(&sender, memory.span(0..2 * KIB)).unwrap();
        let mut larger = post_send(&sender, memory.span(0..2 * KIB + 1));
        hold(MOMENT, || !larger.test().unwrap());
    });
    log.assert_no_warning(&["OFI_NCCL"]);
}

fn unknown_and_obsolete_names_are_reported(job: &Job) {
    job.set("OFI_NCCL_PROTOCL", "RDMA");
    job.set("OFI_NCCL_CQ_READ_COUNT", "4");
    let log = job.run(|rank| talk_to_self(rank.context()));
    log.assert_warned(&["OFI_NCCL_PROTOCL", "OFI_NCCL_PROTOCOL"]);
    assert_eq!(
        log.lines("INFO", &["OFI_NCCL_CQ_READ_COUNT", "no effect"])
            .len(),
        1
    );
    assert_eq!(log.warnings(&[]).len(), 1);
}

fn nothing_is_written_past_the_logger(job: &Job) {
    job.set("NCCL_DEBUG", "NONE");
    job.set("OFI_NCCL_UNKNOWN", "1");
    for log in job.pair(send_briefly, receive_briefly) {
        assert_eq!(log.text(), "");
    }
}
