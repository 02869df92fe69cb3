use std::{env, ffi::OsString, fs, os::unix::ffi::OsStringExt, time::Duration};

use ofi_settings::*;

fn parse(vars: &[(&str, &str)]) -> Result<(Settings, Vec<Notice>), Error> {
    Settings::parse(vars.iter().map(|(name, value)| (name.into(), value.into())))
}

fn with(name: &str, value: &str) -> Settings {
    let (settings, notices) = parse(&[(&format!("OFI_NCCL_{name}"), value)]).unwrap();
    assert_eq!(notices, []);
    settings
}

#[test]
fn the_reference_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, reference_page()).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == reference_page(),
        "docs/settings.md is stale: run `UPDATE_DOCS=1 cargo test -p ofi-settings`"
    );
}

#[test]
fn other_variables_leave_the_defaults() {
    let (settings, notices) = parse(&[("PATH", "/bin"), ("NCCL_PROTO", "LL")]).unwrap();
    assert_eq!((&settings, notices), (&Settings::default(), vec![]));
    assert_eq!(settings.min_stripe_size, 128 << 10);
    assert_eq!(settings.accept_timeout, Duration::from_secs(7200));
    assert_eq!(settings.exclude_tcp_if, ["lo", "docker0"]);
    assert_eq!((settings.protocol, settings.sample_period), (None, None));
}

#[test]
fn keywords_and_switches_are_read_as_typed() {
    for text in [
        "SENDRECV",
        "sendrecv",
        " SendRecv\r",
        "\"sendrecv\"",
        "'send_recv' ",
    ] {
        assert_eq!(
            with("PROTOCOL", text).protocol,
            Some(Protocol::SendRecv),
            "{text:?}"
        );
    }
    for text in ["1", "TRUE", "On", "yes\r\n", "2"] {
        assert!(with("ABORT_ON_ERROR", text).abort_on_error, "{text:?}");
    }
    for text in ["0", "False", "OFF", " no"] {
        assert!(
            !with("USE_LOW_LATENCY_TC", text).use_low_latency_tc,
            "{text:?}"
        );
    }
}

#[test]
fn sizes_take_suffixes_and_hex() {
    for text in ["8192", "8k", "8 KiB", "8KB", "8kib", "0x2000", "0X2000"] {
        assert_eq!(
            with("EAGER_MAX_SIZE", text).eager_max_size,
            Some(8192),
            "{text:?}"
        );
    }
    for (text, bytes) in [("-1", -1), ("off", -1), ("0", 0), ("1.5M", 3 << 19)] {
        assert_eq!(
            with("EAGER_MAX_SIZE", text).eager_max_size,
            Some(bytes),
            "{text:?}"
        );
    }
    assert!(
        parse_size("8 apples")
            .unwrap_err()
            .to_string()
            .contains("8 apples")
    );
}

#[test]
fn times_take_suffixes_and_default_to_seconds() {
    for text in ["90", "90s", "90 S", "1.5 min", "1m 30s", "90000ms", "90.0"] {
        assert_eq!(
            with("PEER_TIMEOUT", text).peer_timeout.as_millis(),
            90_000,
            "{text:?}"
        );
    }
    assert_eq!(with("LINGER", "0").linger, Duration::ZERO);
    for text in ["75", "75.0", "75us", "0.075 ms"] {
        assert_eq!(
            with("NET_LATENCY", text).net_latency,
            Some(75.0),
            "{text:?}"
        );
    }
}

#[test]
fn an_empty_value_is_the_default_or_an_empty_list() {
    for name in [
        "PROTOCOL",
        "LANES",
        "MIN_STRIPE_SIZE",
        "SYSFS_ROOT",
        "NVTX_TRACE_DIMENSION",
    ] {
        assert_eq!(with(name, " \"\" "), Settings::default(), "{name}");
    }
    assert!(with("EXCLUDE_TCP_IF", "").exclude_tcp_if.is_empty());
    assert_eq!(
        with("EXCLUDE_TCP_IF", "ib0, Eth1,").exclude_tcp_if,
        ["ib0", "Eth1"]
    );
}

#[test]
fn nvtx_dimensions_combine() {
    for (text, per_dev, per_comm) in [
        ("per_dev", true, false),
        ("PER_COMM", false, true),
        ("per-comm, PER_DEV", true, true),
        ("none", false, false),
    ] {
        let dimension = with("NVTX_TRACE_DIMENSION", text).nvtx_trace_dimension;
        assert_eq!(dimension, NvtxDimension { per_dev, per_comm }, "{text:?}");
    }
}

#[test]
fn a_metrics_directory_turns_sampling_on() {
    let dir = ("OFI_NCCL_METRICS_DIR", "/run/Metrics");
    let (settings, _) = parse(&[dir]).unwrap();
    assert_eq!(settings.metrics_dir, Some("/run/Metrics".into()));
    assert_eq!(settings.sample_period, Some(Duration::from_secs(1)));
    let (settings, _) = parse(&[dir, ("OFI_NCCL_SAMPLE_PERIOD", "50ms")]).unwrap();
    assert_eq!(settings.sample_period, Some(Duration::from_millis(50)));
}

#[test]
fn a_bad_value_names_the_variable_the_value_and_what_it_takes() {
    for (name, value, takes) in [
        ("PROTOCOL", "udp", "RDMA or SENDRECV"),
        ("FORCE_NUM_RAILS", "9", "0 to 8"),
        ("LANES", "-1", "0 to 16"),
        ("LANES", "1.5", "whole number"),
        ("MIN_STRIPE_SIZE", "0", "size"),
        ("MIN_STRIPE_SIZE", "99999999999999999999", "size"),
        ("EAGER_MAX_SIZE", "-2", "-1"),
        ("LTTNG", "maybe", "on or off"),
        ("PEER_TIMEOUT", "0", "1ms"),
        ("PEER_TIMEOUT", "1e300", "30 days"),
        ("LINGER", "-3", "time"),
        ("NET_LATENCY", "nan", "microseconds"),
        ("NVTX_TRACE_DIMENSION", "NONE,PER_DEV", "PER_COMM"),
    ] {
        let name = format!("OFI_NCCL_{name}");
        let message = parse(&[(&name, value)]).unwrap_err().to_string();
        assert!(
            [&name, value, takes]
                .iter()
                .all(|part| message.contains(part)),
            "{message}"
        );
    }
    let not_text = (
        "OFI_NCCL_METRICS_DIR".into(),
        OsString::from_vec(vec![0xff]),
    );
    assert!(
        Settings::parse([not_text])
            .unwrap_err()
            .takes
            .contains("UTF-8")
    );
}

#[test]
fn a_name_in_another_case_counts_unless_the_proper_one_is_set() {
    let lower = ("ofi_nccl_lanes", "3");
    assert_eq!(parse(&[lower]).unwrap(), (with("LANES", "3"), vec![]));
    let (settings, notices) = parse(&[("OFI_NCCL_LANES", "5"), lower]).unwrap();
    assert_eq!(settings.lanes, Some(5));
    assert!(matches!(&notices[..], [Notice::Unknown { name, .. }] if name == lower.0));
}

#[test]
fn an_unknown_name_gets_the_nearest_known_one() {
    for (typed, meant) in [
        ("PROTOCL", "PROTOCOL"),
        ("NUM_RAILS", "FORCE_NUM_RAILS"),
        ("MAX_EAGER_SIZE", "EAGER_MAX_SIZE"),
        (
            "SKIP_NICS_WITHOUT_ACCEL",
            "SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL",
        ),
    ] {
        let (_, notices) = parse(&[(&format!("OFI_NCCL_{typed}"), "1")]).unwrap();
        let message = notices[0].to_string();
        assert!(
            message.ends_with(&format!("nearest is OFI_NCCL_{meant}")),
            "{message}"
        );
    }
}

#[test]
fn a_variable_without_effect_says_why_whatever_its_value() {
    let (settings, notices) = parse(&[("OFI_NCCL_MR_KEY_SIZE", "wide")]).unwrap();
    assert_eq!(settings, Settings::default());
    let message = notices[0].to_string();
    assert!(
        message.starts_with("OFI_NCCL_MR_KEY_SIZE has no effect here: keys"),
        "{message}"
    );
}
