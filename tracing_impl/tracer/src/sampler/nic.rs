//! A NIC's counters in sysfs.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use ofi_tracing_events::nvtx::NIC_METRIC;

use super::{Metric, Sample, Skipped, Value};

/// A gauge, since sysfs does not say which of its files only ever rise.
const METRIC: Metric = Metric(NIC_METRIC, "A counter of a NIC, as sysfs gives it");
/// Files that sit among the counters: verbs' caching time, and cxi's dump of all the others.
const NOT_COUNTERS: [&str; 2] = ["lifespan", "ALL-in-binary"];

pub(super) fn sample(sysfs: &Path, nic: &str, skipped: &mut Skipped) -> Vec<Sample> {
    let groups = groups(sysfs, nic);
    let found = if groups.is_empty() {
        Err("sysfs has no counters for it")
    } else {
        Ok(())
    };
    skipped.check(format_args!("NIC {nic}"), found);
    let mut samples = Vec::new();
    for (group, directory) in groups {
        let entries = skipped.check(directory.display(), fs::read_dir(&directory));
        for entry in entries.into_iter().flatten().flatten() {
            let (path, counter) = (
                entry.path(),
                entry.file_name().to_string_lossy().into_owned(),
            );
            if NOT_COUNTERS.contains(&counter.as_str()) || path.is_dir() {
                continue;
            }
            samples.extend(
                skipped
                    .check(path.display(), read(&path))
                    .map(|value| Sample {
                        metric: METRIC,
                        labels: vec![
                            ("nic", nic.into()),
                            ("group", group.clone()),
                            ("counter", counter),
                        ],
                        value: Value::Gauge(value),
                    }),
            );
        }
    }
    samples
}

/// The directories of counters that `nic` has, each with its path below the NIC's own.
fn groups(sysfs: &Path, nic: &str) -> Vec<(String, PathBuf)> {
    let class = |class| sysfs.join("class").join(class).join(nic);
    let mut groups = vec![
        ("net", "statistics".to_owned()),
        ("cxi", "device/telemetry".to_owned()),
        ("infiniband", "hw_counters".to_owned()),
    ];
    for port in fs::read_dir(class("infiniband").join("ports"))
        .into_iter()
        .flatten()
        .flatten()
    {
        let port = port.file_name();
        let of_port = |name| ("infiniband", format!("ports/{}/{name}", port.display()));
        groups.extend(["counters", "hw_counters"].map(of_port));
    }
    groups
        .into_iter()
        .map(|(kind, group)| (group.clone(), class(kind).join(group)))
        .filter(|(_, directory)| directory.is_dir())
        .collect()
}

/// cxi writes `value@seconds.nanoseconds`; the others, a bare number.
fn read(path: &Path) -> Result<u64, Box<dyn Error>> {
    let text = fs::read_to_string(path)?;
    Ok(text.split('@').next().unwrap_or_default().trim().parse()?)
}
