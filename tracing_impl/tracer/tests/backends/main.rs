//! The back ends that need no outside tool. NVTX and LTTng are tested in `tests/tracing`.

mod profiler;
mod sampler;

use nccl_net_host::log::{self, Capture};
use ofi_tracing::{Fields, Rail, Span};

fn device(nics: &[&str]) -> Vec<Rail> {
    nics.iter().map(|&nic| Rail { nic: nic.into() }).collect()
}

fn on(rail: u8, bytes: u32) -> Fields {
    Fields {
        rail,
        bytes,
        seq: 0,
    }
}

fn capture_log() -> Capture {
    ofi_tracing::log::install(Some(log::LOGGER));
    Capture::start()
}

const _: () = assert!(size_of::<Span>() <= 8);

#[test]
fn messages_reach_nccl_as_text_with_their_level_and_flags() {
    let capture = capture_log();
    tracing::warn!("logged {}", "%s%n\0");
    tracing::info!(rail = 1, "logged");
    tracing::debug!("logged quietly");
    tracing::trace!("logged never");
    let mut lines = capture.lines();
    lines.retain(|line| line.text.contains("logged"));
    let lines: Vec<_> = lines
        .iter()
        .map(|line| (line.level, line.flags, &*line.text))
        .collect();
    let expected = [
        (log::WARN, log::ALL, "NET/OFI logged %s%n\\0"),
        (log::INFO, log::INIT | log::NET, "NET/OFI logged rail=1"),
        (log::INFO, log::NET, "NET/OFI logged quietly"),
    ];
    assert_eq!(lines, expected);
}
