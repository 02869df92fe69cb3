//! Prometheus text files, as node_exporter's textfile collector reads them.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{fmt, process};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::{Sample, Value};
use crate::Error;

/// How long a finished process's totals stay, for the last scrapes.
const KEPT_FOR: Duration = Duration::from_secs(600);

pub(super) struct Textfiles {
    directory: PathBuf,
    host: String,
    stale_after: Duration,
}

impl Textfiles {
    /// Writes a first file at once, so that a bad directory is an error at `init`.
    pub fn create(directory: &Path, host: &str, period: Duration) -> Result<Self, Error> {
        let create = || {
            fs::create_dir_all(directory)?;
            let files = Self {
                // The host process may change its working directory.
                directory: path::absolute(directory)?,
                host: host.to_owned(),
                stale_after: KEPT_FOR.saturating_add(period),
            };
            files.write_process(Vec::new()).map(|()| files)
        };
        create().map_err(|error| Error::MetricsDir(directory.to_owned(), error))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn write_process(&self, samples: Vec<Sample>) -> io::Result<()> {
        let pid = process::id().to_string();
        self.write(&pid, Some(("pid", pid.clone())), samples)
    }

    pub fn write_node(&self, samples: Vec<Sample>) -> io::Result<()> {
        self.write("node", None, samples)
    }

    /// Removes the files of this node's processes that have stopped writing.
    pub fn remove_stale(&self) -> io::Result<()> {
        let prefix = self.prefix();
        for entry in fs::read_dir(&self.directory)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let owner = name
                .strip_prefix(&prefix)
                .and_then(|rest| rest.strip_suffix(".prom"));
            if owner.is_some_and(|pid| pid.parse::<u32>().is_ok())
                && entry
                    .metadata()?
                    .modified()?
                    .elapsed()
                    .is_ok_and(|age| age > self.stale_after)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// `@` is in no host's name, so one host's prefix never matches another's files.
    fn prefix(&self) -> String {
        format!("ofi-nccl@{}@", self.host)
    }

    fn write(
        &self,
        owner: &str,
        label: Option<(&'static str, String)>,
        mut samples: Vec<Sample>,
    ) -> io::Result<()> {
        let labels = [("host", self.host.clone())].into_iter().chain(label);
        let labels = labels.map(|(key, value)| (key.into(), value.into()));
        let mut registry = Registry::with_prefix_and_labels("ofi_nccl", labels);
        samples.sort_by_key(|sample| sample.metric);
        registry.register_collector(Box::new(Sorted(samples)));
        let mut contents = String::new();
        text::encode(&mut contents, &registry).map_err(io::Error::other)?;

        // The collector usually runs as another user.
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(&self.directory)?;
        file.write_all(contents.as_bytes())?;
        file.persist(
            self.directory
                .join(format!("{}{owner}.prom", self.prefix())),
        )?;
        Ok(())
    }
}

/// Samples, with those of one metric together.
#[derive(Debug)]
struct Sorted(Vec<Sample>);

impl Collector for Sorted {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for family in self.0.chunk_by(|a, b| a.metric == b.metric) {
            let Sample { metric, value, .. } = &family[0];
            let kind = encodable(value).metric_type();
            let mut encoder = encoder.encode_descriptor(metric.0, metric.1, None, kind)?;
            for sample in family {
                encodable(&sample.value).encode(encoder.encode_family(&sample.labels)?)?;
            }
        }
        Ok(())
    }
}

fn encodable(value: &Value) -> Box<dyn EncodeMetric> {
    match value {
        Value::Counter(value) => Box::new(ConstCounter::new(*value)),
        Value::Gauge(value) => Box::new(ConstGauge::new(*value as f64)),
        Value::Histogram(histogram) => Box::new(histogram.clone()),
    }
}
