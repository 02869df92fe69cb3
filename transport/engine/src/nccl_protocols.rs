//! Keeping NCCL's LL and LL128 protocols safe.
//!
//! With those, the GPU polls flags inside a buffer while it fills. LL needs each aligned 8 bytes to
//! appear whole, and LL128 each 128.

use crate::environment;
use crate::provider::Provider;
use crate::{Error, Result};

/// NCCL's default LL buffer, and the steps that it divides it into.
const LL_BUFFER: usize = 512 << 10;
const STEPS: usize = 8;

/// The largest receive that may be LL without saying so.
pub(crate) fn ll_step() -> usize {
    let configured =
        environment::read("NCCL_LL_BUFFSIZE").and_then(|size| ofi_settings::parse_size(&size).ok());
    configured.map_or(LL_BUFFER, |size| LL_BUFFER.max(size)) / STEPS
}

/// The value that `NCCL_PROTO` needs, if any. `placed` says whether NCCL knows where the NICs are.
pub(crate) fn restriction(provider: &Provider, placed: bool) -> Option<&'static str> {
    if provider.orders_128_bytes {
        None
    } else if provider.gpudirect {
        Some("Simple")
    } else {
        // LL is copied in by the CPU. NCCL turns LL128 on for a NIC near the GPU, and on Grace
        // even a NIC with no PCI path counts as near.
        (placed || !cfg!(target_arch = "x86_64")).then_some("^LL128")
    }
}

/// Refuses a user's `NCCL_PROTO` that turns on a protocol which could corrupt data.
pub(crate) fn check_choice(provider: &Provider, choice: Option<&str>) -> Result<()> {
    let Some(choice) = choice.filter(|_| !provider.orders_128_bytes) else {
        return Ok(());
    };
    let (unsafe_protocols, remedy): (&[_], _) = if provider.gpudirect {
        (&["LL128", "LL"], "Simple")
    } else {
        (&["LL128"], "^LL128")
    };
    match unsafe_protocols
        .iter()
        .find(|protocol| enables(choice, protocol))
    {
        None => Ok(()),
        Some(protocol) => Err(Error::usage(format_args!(
            "NCCL_PROTO={choice} turns on {protocol}, which can corrupt data because {} does not place bytes in order; unset it, or use NCCL_PROTO={remedy}",
            provider.name
        ))),
    }
}

/// Reads NCCL's syntax: `list;function:list`, where a list that starts with `^` enables all but its members.
fn enables(choice: &str, protocol: &str) -> bool {
    choice
        .split(';')
        .filter(|entry| !entry.trim().is_empty())
        .any(|entry| {
            let list = entry.rsplit(':').next().unwrap_or(entry).trim();
            let members = list.strip_prefix('^').unwrap_or(list);
            members
                .split(',')
                .any(|member| member.trim().eq_ignore_ascii_case(protocol))
                != list.starts_with('^')
        })
}

#[cfg(test)]
mod tests {
    use super::enables;

    #[test]
    fn reads_nccl_proto_as_nccl_does() {
        for choice in [
            "LL128",
            "ll,ll128,simple",
            "^LL",
            "^Simple",
            "^LL128;allreduce:LL128",
            "LL,Simple;allreduce:^LL",
        ] {
            assert!(enables(choice, "LL128"), "{choice}");
        }
        for choice in [
            "",
            "LL",
            "Simple",
            "LL,Simple",
            "^LL128",
            "^ll,ll128",
            "Simple;broadcast:LL",
        ] {
            assert!(!enables(choice, "LL128"), "{choice}");
        }
    }
}
