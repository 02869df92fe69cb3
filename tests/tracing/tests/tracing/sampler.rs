//! The sampler across processes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{EMIT, Running, eventually, run};

const LEADS: &str = "This process samples the node's hardware";

/// A process that samples into `directory`, and finds its libraries there first.
struct Sampling {
    process: Running,
    log: PathBuf,
}

impl Sampling {
    fn start(directory: &Path, name: &str) -> Self {
        let log = directory.join(name);
        let mut command = Command::new(EMIT);
        command.arg("sample").arg(directory).stdin(Stdio::piped());
        command
            .env("NCCL_DEBUG", "INFO")
            .env("LD_LIBRARY_PATH", directory);
        let process = Running(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
        Self { process, log }
    }

    fn logged(&self, text: &str) -> usize {
        fs::read_to_string(&self.log).unwrap().matches(text).count()
    }
}

/// Removes `owner`'s file, once there is one, and returns what it held.
fn take_file(directory: &Path, owner: impl std::fmt::Display) -> String {
    let mut found = None;
    eventually(|| {
        let mut files = fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        found = files.find(|path| path.to_string_lossy().ends_with(&format!("@{owner}.prom")));
        found.is_some()
    });
    let path = found.unwrap();
    let text = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    text
}

#[test]
fn one_process_samples_the_hardware_and_another_takes_over_when_it_is_killed() {
    let directory = TempDir::new().unwrap();
    let directory = directory.path();
    let mut first = Sampling::start(directory, "first");
    eventually(|| first.logged(LEADS) == 1);
    let second = Sampling::start(directory, "second");
    // By its third file, it has tried for the lead.
    for _ in 0..3 {
        take_file(directory, second.process.0.id());
    }
    assert_eq!(second.logged(LEADS), 0);

    first.process.0.kill().unwrap();
    eventually(|| second.logged(LEADS) == 1);
    take_file(directory, "node");
    let fresh = take_file(directory, "node");
    assert!(
        fresh.contains(r#"nic="lo",group="statistics",counter="rx_bytes""#),
        "{fresh}"
    );
}

#[test]
fn gpu_counters_come_from_nvml_and_an_unsupported_one_is_reported_once() {
    let directory = TempDir::new().unwrap();
    let directory = directory.path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tracing/nvml.c");
    let library = directory.join("libnvidia-ml.so.1");
    run(Command::new("cc")
        .args(["-shared", "-fPIC", source, "-o"])
        .arg(library));

    let sampling = Sampling::start(directory, "log");
    let [.., text] = [(); 3].map(|()| take_file(directory, "node"));
    let gpu = text.lines().filter_map(|line| {
        let (name, labels) = line.strip_prefix("ofi_nccl_gpu_")?.split_once('{')?;
        Some((name, labels.split_once(r#"gpu="0"} "#)?.1.parse().ok()?))
    });
    let expected = [
        ("memory_size_bytes", 8000.0),
        ("memory_used_bytes", 3000.0),
        ("pcie_rx_bytes_per_second", 2048.0),
        ("pcie_tx_bytes_per_second", 1024.0),
    ];
    assert_eq!(gpu.collect::<Vec<(_, f64)>>(), expected);
    assert_eq!(sampling.logged("skips gpu_pcie_replays of GPU 0"), 1);
}
