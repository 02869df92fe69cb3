//! How events are spelled in an NVTX trace: the writing and the reading, side by side.

use std::fmt::Display;

/// What every one of our domains' names starts with.
pub const DOMAIN_PREFIX: &str = "aws-ofi-nccl ";
/// The domain of the sampler's marks.
pub const SAMPLES_DOMAIN: &str = "aws-ofi-nccl samples";
/// The metric of every NIC counter, which the keys `nic`, `group` and `counter` tell apart.
pub const NIC_METRIC: &str = "nic_counter";

const DEVICE_DOMAIN: &str = "aws-ofi-nccl dev ";
/// Decimal, so that both numbers can be read off a tooltip.
const SEQ_UNIT: u64 = 10_000_000_000;
/// Keeps the payload positive in SQLite, whose integers are signed.
const SEQ_WRAP: u32 = 100_000_000;

pub fn device_domain(device: usize, rail: usize) -> String {
    format!("{DEVICE_DOMAIN}{device}_{rail}")
}

/// The device and rail of a name made by [`device_domain`].
pub fn parse_device_domain(name: &str) -> Option<(u32, u32)> {
    let (device, rail) = name.strip_prefix(DEVICE_DOMAIN)?.split_once('_')?;
    Some((device.parse().ok()?, rail.parse().ok()?))
}

/// aws-ofi-nccl's shape, with an id in place of its pointer: nsys merges domains of one name,
/// and addresses are reused.
pub fn comm_domain(sends: bool, id: u64) -> String {
    let kind = if sends { "s_comm" } else { "r_comm" };
    format!("{DOMAIN_PREFIX}{kind} {id:#x}_0")
}

pub fn payload(seq: u32, bytes: u32) -> u64 {
    u64::from(seq % SEQ_WRAP) * SEQ_UNIT + u64::from(bytes)
}

pub fn payload_bytes(payload: u64) -> u64 {
    payload % SEQ_UNIT
}

/// `key=value,...`, with the characters that would end a value replaced.
pub fn keys<V: Display>(pairs: &[(&str, V)]) -> String {
    let pair =
        |(key, value): &(&str, V)| format!("{key}={}", value.to_string().replace([',', '#'], "_"));
    pairs.iter().map(pair).collect::<Vec<_>>().join(",")
}

/// The value of `key` in a list made by [`keys`]. It ends at `,` or `#`.
pub fn value<'a>(keys: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = keys.split('#').next()?.split(',');
    pairs.find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

pub fn verbose_title(name: &str, keys: &str) -> String {
    format!("{name}:#{keys}#")
}

/// The name and the keys of a title in either format.
pub fn split_title(title: &str) -> (&str, &str) {
    title.split_once(":#").unwrap_or((title, ""))
}

/// The power of four that `bytes` rounds up to, as its exponent: 17 values in all.
pub fn size_class(bytes: u32) -> u32 {
    (u32::BITS - bytes.saturating_sub(1).leading_zeros()).div_ceil(2)
}

/// `1`, `4`, ... `256`, `1K`, ... `4G`.
pub fn size_class_name(class: u32) -> String {
    let unit = ["", "K", "M", "G"][class as usize / 5];
    format!("{}{unit}", 1 << (class % 5 * 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_end_its_title_or_add_a_key() {
        let title = verbose_title("Send", &keys(&[("peer", "a#,rail=7:1"), ("size", "4K")]));
        let (name, keys) = split_title(&title);
        assert_eq!(name, "Send");
        assert_eq!(value(keys, "peer"), Some("a__rail=7:1"));
        assert_eq!(value(keys, "size"), Some("4K"));
        assert_eq!(value(keys, "rail"), None);
    }

    #[test]
    fn the_largest_payload_fits_sqlite_and_keeps_its_bytes() {
        let largest = payload(SEQ_WRAP - 1, u32::MAX);
        assert!(i64::try_from(largest).is_ok());
        assert_eq!(payload_bytes(largest), u64::from(u32::MAX));
        assert_eq!(payload(42, 524_288), 420_000_524_288);
    }

    #[test]
    fn sizes_round_up_to_powers_of_four() {
        let names = [0, 1, 2, 1024, 1025, 524_288, u32::MAX]
            .map(size_class)
            .map(size_class_name);
        assert_eq!(names, ["1", "1", "4", "1K", "4K", "1M", "4G"]);
    }
}
