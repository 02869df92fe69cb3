//! Which way a message takes, and how much control traffic goes with it.

use nccl_net_host::{RecvComm, SendComm};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    strict_eager_sample: [small_messages_in_large_buffers_stop_drawing_grants],
    plain_tcp: [a_message_that_travels_alone_needs_no_grant],
}

/// Posts a receive for all of `into`, lets its grant cross, and sends it `size` checked bytes.
fn pass((sender, from): (&SendComm, &Memory), (receiver, into): (&RecvComm, &Memory), size: usize) {
    let mut request = post_receive(receiver, &[into.all()]);
    assert!(!request.test().unwrap());
    from.write(0, size as u64, size);
    let mut sent = post_send(sender, from.span(0..size));
    assert_eq!(complete(&mut request).unwrap(), [size]);
    complete(&mut sent).unwrap();
    into.check(0, size as u64, size);
}

/// NCCL's Simple protocol does this for every small collective.
fn small_messages_in_large_buffers_stop_drawing_grants(job: &Job) {
    const COUNT: usize = 300;
    job.record();
    job.run(|rank| {
        let (sender, receiver) = loopback(rank.context(), 0).unwrap();
        let (from, into) = (Memory::new(&sender, MIB), Memory::new(&receiver, MIB));
        let count = |kind| strict(rank).events(kind).unwrap().len();
        for size in 1000..1000 + COUNT {
            pass((&sender, &from), (&receiver, &into), size);
        }
        // A grant's frame is longer than a bare header or a greeting's reply, and shorter than a message's.
        let frames = strict(rank).events("send").unwrap();
        let lengths = frames.iter().map(|it| it["len"].parse::<usize>().unwrap());
        let grants = lengths.filter(|len| (64..1000).contains(len)).count();
        assert!((8..COUNT / 4).contains(&grants), "{grants} grants");
        let before = count("send") + count("write");
        pass((&sender, &from), (&receiver, &into), MIB);
        assert!(
            count("send") + count("write") < before + 64,
            "it came in pieces"
        );
    });
}

fn a_message_that_travels_alone_needs_no_grant(job: &Job) {
    const SIZE: usize = 128 * KIB;
    job.set("OFI_NCCL_LANES", "0");
    job.run(|rank| {
        let (sender, receiver) = loopback(rank.context(), 0).unwrap();
        let (from, into) = (Memory::new(&sender, SIZE), Memory::new(&receiver, SIZE));
        from.write(0, 7, SIZE);
        let mut first = post_send(&sender, from.all());
        hold(MOMENT, || !first.test().unwrap());
        receive(&receiver, &[into.all()]).unwrap();
        complete(&mut first).unwrap();
        for size in SIZE - 8..SIZE {
            pass((&sender, &from), (&receiver, &into), size);
        }
        from.write(0, 9, SIZE);
        send(&sender, from.all()).unwrap();
        from.write(0, 10, SIZE);
        assert_eq!(receive(&receiver, &[into.all()]).unwrap(), [SIZE]);
        into.check(0, 9, SIZE);
    });
}
