//! The owners of `nccl-net-host`, in one process.

use nccl_net_host::log::{self, Capture};
use nccl_net_host::{Buffer, Error, NcclResult, Plugin};

#[test]
fn owners_carry_a_message_and_refuse_teardown_out_of_order() {
    let capture = Capture::start();
    // SAFETY: the mock is a plugin.
    let plugin = unsafe { Plugin::load(crate::mock(), None) }.unwrap();
    let (context, _second) = (plugin.init().unwrap(), plugin.init().unwrap());
    let [line] = &capture.at(log::INFO)[..] else {
        panic!("a v8 table is initialised once")
    };
    assert!(line.starts_with("mock v8 sees"));

    let (listener, mut handle) = context.listen(0).unwrap();
    let sender = context.connect(0, &mut handle).unwrap().unwrap();
    let receiver = std::iter::repeat_with(|| listener.accept().unwrap())
        .flatten()
        .next()
        .unwrap();
    let buffer = Buffer::new(8).unwrap();
    buffer.write(0, b"ping");
    let (source, target) = (
        sender.register(&buffer).unwrap(),
        receiver.register(&buffer).unwrap(),
    );
    let mut send = sender.isend(source.span(0..4)).unwrap().unwrap();
    let mut receive = receiver
        .irecv_optional(&[target.span(4..8)])
        .unwrap()
        .unwrap();
    while !(send.test().unwrap() & receive.test().unwrap()) {}
    assert_eq!(
        (receive.sizes(), &buffer.read(0..8)[..]),
        (&[4][..], &b"pingping"[..])
    );

    source.deregister().unwrap();
    sender.close().unwrap();
    let mut orphan = receiver.irecv(&[target.all()]).unwrap().unwrap();
    let error = std::iter::repeat_with(|| orphan.test())
        .find_map(Result::err)
        .unwrap();
    assert_eq!(error.code(), Some(NcclResult::REMOTE_ERROR));
    assert!(matches!(
        receiver.iflush(&[]),
        Err(Error::Missing("iflush"))
    ));
    assert!(matches!(receiver.close(), Err(Error::InUse("closeRecv"))));
    assert!(matches!(context.finalize(), Err(Error::InUse("finalize"))));
}
