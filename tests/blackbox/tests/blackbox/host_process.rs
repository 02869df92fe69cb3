//! The process belongs to the application: its signals, its environment, its children, its exit.

use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use nccl_net_host::{Context, RecvComm, SendComm};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    sample: [
        signal_handlers_stay_as_found,
        getenv_is_safe_during_init,
        children_neither_disturb_traffic_nor_inherit_it,
        comms_can_be_closed_from_an_exit_handler,
    ],
    most: [exit_with_transfers_in_flight_is_clean],
}

/// Known fault: loading libfabric takes over signals, and Python no longer sees its SIGINT.
fn signal_handlers_stay_as_found(job: &Job) {
    static INTERRUPTED: AtomicBool = AtomicBool::new(false);
    extern "C" fn on_interrupt(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    fn handlers() -> Vec<(libc::c_int, libc::sighandler_t)> {
        // SAFETY: all zeros is a valid `sigaction`, which the call only fills in.
        let handler = |signal| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action.sa_sigaction)
        };
        (1..32).map(handler).collect()
    }
    job.run(|rank| {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(libc::SIGINT, on_interrupt as *const () as _) };
        let before = handlers();
        let context = rank.init();
        let (sender, receiver) = loopback(&context, 0).unwrap();
        exchange(&sender, &receiver, Plan::MIXED);
        assert_eq!(handlers(), before);
        // SAFETY: the signal goes to this process, which handles it.
        unsafe { libc::kill(libc::getpid(), libc::SIGINT) };
        until(|| INTERRUPTED.load(Ordering::Relaxed));
        exchange(&sender, &receiver, Plan::BRIEF);
        drop((sender, receiver, context));
        assert_eq!(handlers(), before);
    });
}

/// Known fault: `init` sets variables while other threads read the environment. An instance type
/// with many defaults makes it set them.
fn getenv_is_safe_during_init(job: &Job) {
    if job.fabric.name.starts_with("efa-direct") {
        job.set("OFI_NCCL_PLATFORM", "AWS");
        job.set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge");
        job.set("NCCL_BUFFSIZE", "1234");
    }
    job.run(|rank| {
        let over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    // SAFETY: that this is safe is what is being tested.
                    let [absent, present] =
                        [c"ABSENT", c"NCCL_DEBUG"].map(|it| unsafe { libc::getenv(it.as_ptr()) });
                    assert!(absent.is_null() && !present.is_null());
                    std::thread::yield_now();
                }
            });
            let outcome = rank.load(None).init();
            over.store(true, Ordering::Relaxed);
            talk_to_self(&outcome.unwrap());
        });
        if std::env::var_os("OFI_NCCL_PLATFORM").is_some() {
            assert_eq!(std::env::var("NCCL_BUFFSIZE").unwrap(), "1234");
            assert_eq!(std::env::var("NCCL_P2P_NET_CHUNKSIZE").unwrap(), "524288");
            rank.log.assert_informed(&["NCCL_P2P_NET_CHUNKSIZE"]);
        }
    });
}

/// Known fault: a fork or an exec in the middle of traffic breaks it. A forked child that calls
/// `exit` runs the plugin's exit handlers, with none of its threads.
fn children_neither_disturb_traffic_nor_inherit_it(job: &Job) {
    const PLAN: Plan = Plan::MIXED.count(48);
    fn with_children(flow: &mut dyn Flow) {
        while !flow.is_finished() {
            (0..8).for_each(|_| until(|| flow.step().unwrap()));
            let mut status = -1;
            // SAFETY: the child does nothing but exit.
            unsafe {
                match libc::fork() {
                    0 => libc::exit(0),
                    child => libc::waitpid(child, &mut status, 0),
                }
            };
            // To valgrind, what the parent's other threads held is leaked in the child.
            let excused = under_valgrind() && libc::WIFEXITED(status);
            assert!(status == 0 || excused, "the child's status is {status}");
            output_of(&mut Command::new("true"));
        }
        // libfabric's sockets are found and marked shortly after they open.
        until(|| {
            let inherited = output_of(Command::new("ls").args(["-l", "/proc/self/fd"]));
            let is_inherited = |socket: &TcpSocket| inherited.contains(&socket.link);
            !tcp_sockets().iter().any(is_inherited)
        });
    }
    job.pair(
        |rank| with_children(&mut Sender::new(&rank.connect("comm"), PLAN)),
        |rank| with_children(&mut Receiver::new(&rank.accept("comm"), PLAN)),
    );
}

/// Known fault: a process that exits without closing anything crashes or hangs on its way out.
fn exit_with_transfers_in_flight_is_clean(job: &Job) {
    fn exit_midway(rank: &Rank, flow: &mut dyn Flow) {
        (0..8).for_each(|_| until(|| flow.step().unwrap()));
        rank.reach(&format!("midway-{}", rank.index));
        until(|| flow.step().is_err() || rank.has(&format!("midway-{}", 1 - rank.index)));
        std::process::exit(0);
    }
    const PLAN: Plan = Plan::MIXED.count(u64::MAX);
    job.set_time("OFI_NCCL_LINGER", MOMENT);
    job.pair(
        |rank| exit_midway(rank, &mut Sender::new(&rank.connect("comm"), PLAN)),
        |rank| exit_midway(rank, &mut Receiver::new(&rank.accept("comm"), PLAN)),
    );
}

/// Known fault: the plugin's own exit handler has freed what the application's then closes. The
/// application's is registered first, and so runs last.
fn comms_can_be_closed_from_an_exit_handler(job: &Job) {
    static OPEN: Mutex<Option<(Memory, SendComm, RecvComm, Context)>> = Mutex::new(None);
    extern "C" fn close() {
        let (memory, sender, receiver, context) = OPEN.lock().unwrap().take().unwrap();
        memory.region.deregister().unwrap();
        sender.close().unwrap();
        receiver.close().unwrap();
        context.finalize().unwrap();
        eprintln!("closed at exit");
    }
    let log = job.run(|rank| {
        // SAFETY: `close` is part of this executable.
        unsafe { libc::atexit(close) };
        let context = rank.init();
        let (sender, receiver) = loopback(&context, 0).unwrap();
        exchange(&sender, &receiver, Plan::MIXED);
        *OPEN.lock().unwrap() = Some((Memory::new(&receiver, MIB), sender, receiver, context));
    });
    assert!(log.text().contains("closed at exit"));
}
