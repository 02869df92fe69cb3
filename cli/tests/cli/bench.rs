//! `ofi-nccl bench` on one host.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::{Value, json};

use crate::{PROGRAM, assert_fails, bench, json, mock, stderr};

fn column(report: &Value, field: &str) -> Value {
    report["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].clone())
        .collect()
}

#[test]
fn every_benchmark_runs_by_default() {
    let report = json(
        &bench("--json --sizes 1k --comms 3,70 --ranks 3")
            .output()
            .unwrap(),
    );
    let names = json!([
        "latency",
        "bandwidth",
        "allreduce",
        "idle-sweep",
        "startup-time",
        "startup-memory",
        "first-connection-memory",
        "time-per-comm",
        "memory-per-comm",
        "time-per-comm",
        "memory-per-comm",
        "register"
    ]);
    assert_eq!(column(&report, "name"), names);
    assert_eq!(report["results"][9]["comms"], 70);
    assert_eq!(report["plugin"]["name"], "Mock");
    assert_eq!(report["plugin"]["table"], 8);
}

#[test]
fn sizes_may_be_empty_odd_or_suffixed() {
    let mut command = bench("--json --only Latency,bandwidth,all-reduce --connections 3 --ranks 5");
    let report = json(
        &command
            .args(["--sizes", "0, 3,1.5 kb,3MiB,3145729"])
            .output()
            .unwrap(),
    );
    assert_eq!(
        column(&report, "size"),
        json!([0, 3, 1536, 3 << 20, 3145729].repeat(3))
    );
}

#[test]
fn the_table_shows_exact_sizes() {
    let output = bench("--only allreduce --sizes 1025,64K").output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    for text in [
        "(Mock, v8, device mock0)",
        " 1025 B ",
        " 64 KiB ",
        "checked and correct",
    ] {
        assert!(table.contains(text), "{table}");
    }
}

#[test]
fn a_baseline_takes_turns_and_is_compared_by_medians() {
    let folder = tempfile::tempdir().unwrap();
    symlink(mock(), folder.path().join("other.so")).unwrap();
    let mut command = bench("--json --only latency --sizes 8 --rounds 3 --baseline other.so");
    let output = command.current_dir(&folder).output().unwrap();
    let turns: Vec<_> = stderr(&output)
        .lines()
        .map(|line| line.ends_with("other.so"))
        .collect();
    assert_eq!(turns, [false, true, true, false, false, true]);

    let row = &json(&output)["results"][0];
    let [plugin, baseline] = ["plugin", "baseline"].map(|role| {
        let mut rounds: Vec<f64> = serde_json::from_value(row[role]["rounds"].clone()).unwrap();
        rounds.sort_by(f64::total_cmp);
        assert_eq!(row[role]["median"], rounds[1]);
        rounds[1]
    });
    assert!((row["ratio"].as_f64().unwrap() * plugin / baseline - 1.0).abs() < 1e-9);
}

#[test]
fn a_faulty_plugin_ends_the_run_with_the_cause() {
    for (fault, cause) in [
        (
            "corrupt",
            "wrong result from an all-reduce of 1001 bytes: byte ",
        ),
        (
            "stale",
            "wrong result from an all-reduce of 1001 bytes: byte ",
        ),
        ("short", "bytes arrived as"),
        ("error", "test returned ncclRemoteError"),
        ("crash", "died (signal: 6 (SIGABRT)"),
    ] {
        let mut command = bench("--only allreduce --sizes 1001");
        assert_fails(&command.env("MOCK_FAULT", fault).output().unwrap(), cause);
    }
}

#[test]
fn a_stuck_plugin_times_out() {
    for (fault, cause) in [
        ("stall", "transfers made no progress"),
        ("hang", "may be blocking"),
    ] {
        let mut command = bench("--only allreduce --sizes 8 --timeout 3");
        assert_fails(&command.env("MOCK_FAULT", fault).output().unwrap(), cause);
    }
}

#[test]
fn traffic_stays_on_loopback_unless_an_interface_is_chosen() {
    let log = |command: &mut Command| stderr(&command.env("NCCL_DEBUG", "info").output().unwrap());
    let by_default = log(&mut bench("--only startup"));
    assert!(
        by_default.contains(r#"NCCL INFO mock v8 sees [Some("lo"), Some("lo")]"#),
        "{by_default}"
    );
    let chosen = log(bench("--only startup").env("FI_TCP_IFACE", "test0"));
    assert!(chosen.contains(r#"sees [None, Some("test0")]"#), "{chosen}");
}

#[test]
fn the_default_plugin_is_found_from_the_executable() {
    let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name| prefix.path().join(name);
    fs::create_dir_all(path("bin")).unwrap();
    fs::create_dir_all(path("lib/ofi-nccl")).unwrap();
    fs::hard_link(PROGRAM, path("bin/ofi-nccl")).unwrap();
    let mut command = Command::new(path("bin/ofi-nccl"));
    command
        .env_clear()
        .args(["bench", "--only=startup", "--json"]);
    assert_fails(&command.output().unwrap(), "name a library with --plugin");
    for library in ["lib/ofi-nccl/libnccl-net-ofi.so", "bin/libnccl_net_ofi.so"] {
        symlink(mock(), path(library)).unwrap();
        let report = json(&command.output().unwrap());
        assert!(
            report["plugin"]["library"]
                .as_str()
                .unwrap()
                .ends_with(library)
        );
    }
}

#[test]
fn bad_options_are_refused_by_name() {
    for (options, cause) in [
        ("--sizes 2G", "a size from 0 to 1G"),
        ("--sizes 8,lots", "'lots' for '--sizes"),
        ("--only speed", "choose from latency, bandwidth"),
        ("--window 33", "--window"),
        ("--ranks 1", "--ranks"),
        ("--ranks 257", "--ranks is at most 256"),
        ("--comms 0", "--comms"),
        ("--timeout nan", "expected seconds"),
        ("--rendezvous localhost", "--rendezvous needs --rank"),
        (
            "--rank 2 --ranks 2 --rendezvous localhost",
            "rank 2 is not one of 2",
        ),
        ("--device 1", "there is no device 1"),
        ("--table v12", "exports no ncclNetPlugin_v12"),
        (
            "--baseline /no/such.so",
            "/no/such.so: cannot open shared object file",
        ),
        (
            "--baseline libc.so.6",
            "libc.so.6 exports no ncclNetPlugin_v6 to v12",
        ),
    ] {
        assert_fails(
            &bench(options).arg("--only=startup").output().unwrap(),
            cause,
        );
    }
}
