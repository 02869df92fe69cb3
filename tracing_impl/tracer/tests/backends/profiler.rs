use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use nccl_net_sys::NcclResult;
use nccl_net_sys::profiler::{Action, START, STOP};
use ofi_tracing::{CommTrace, Config, Direction, Range, Span, Tracer};

use crate::{device, on};

/// The handle of a step whose events the profiler does not want.
const UNWANTED: usize = 99;

#[derive(Debug, PartialEq)]
enum Call {
    /// The step's handle, the operation and the length.
    Start(usize, c_int, usize),
    Stop(usize),
}

thread_local!(static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) });

/// Reads the description at the offsets of `ncclProfilerNetSockDescr_v1_t`.
unsafe extern "C" fn callback(
    event: *mut *mut c_void,
    action: Action,
    phandle: *mut c_void,
    plugin_id: i64,
    data: *mut c_void,
) -> NcclResult {
    // SAFETY: the contract of `ncclProfilerCallback_t`, which is under test.
    let call = unsafe {
        if action == STOP {
            Call::Stop(*event as usize)
        } else {
            assert_eq!(
                (action, plugin_id, *data.cast::<u8>()),
                (START, 0x2_0001, 1)
            );
            if phandle as usize != UNWANTED {
                *event = phandle;
            }
            Call::Start(
                phandle as usize,
                *data.byte_add(12).cast(),
                *data.byte_add(16).cast(),
            )
        }
    };
    CALLS.with_borrow_mut(|calls| calls.push(call));
    NcclResult::SUCCESS
}

fn profiled() -> (Tracer, CommTrace) {
    let tracer = Tracer::start(&Config::default(), &[device(&["lo"])]).unwrap();
    let trace = tracer.comm(0, Direction::Send, "peer:1");
    tracer.set_profiler(Some(callback as _));
    (tracer, trace)
}

#[test]
fn each_event_stops_once_however_its_range_ends() {
    let (_tracer, trace) = profiled();
    let ended = trace.begin_request(Range::Send, on(0, 100), 1);
    trace.end(ended, 100);
    let abandoned = trace.begin_request(Range::Recv, on(0, 200), 2);
    // This span's slot has been reused.
    trace.end(ended, 100);
    let open = trace.begin_request(Range::Send, on(0, 300), 3);
    trace.abandon(abandoned);
    trace.clone().close();
    trace.close();
    trace.end(open, 300);
    use Call::{Start, Stop};
    let expected = [
        Start(1, 0, 100),
        Stop(1),
        Start(2, 1, 200),
        Start(3, 0, 300),
        Stop(2),
        Stop(3),
    ];
    assert_eq!(CALLS.take(), expected);
}

#[test]
fn nothing_opens_without_a_handle_or_a_profiler_that_wants_it() {
    let (_tracer, trace) = profiled();
    assert_eq!(
        trace.begin_request(Range::Send, on(0, 1), 0),
        Span::default()
    );
    assert_eq!(
        trace.begin_request(Range::Send, on(0, 1), UNWANTED),
        Span::default()
    );
    assert_eq!(
        CommTrace::disabled().begin_request(Range::Send, on(0, 1), 1),
        Span::default()
    );
    assert_eq!(CALLS.take(), [Call::Start(UNWANTED, 0, 1)]);
}

#[test]
fn the_profiler_is_not_called_at_or_after_teardown() {
    let (tracer, trace) = profiled();
    let open = trace.begin_request(Range::Send, on(0, 1), 1);
    drop(tracer);
    trace.end(open, 1);
    trace.begin_request(Range::Send, on(0, 1), 2);
    assert_eq!(CALLS.take(), [Call::Start(1, 0, 1)]);
}
