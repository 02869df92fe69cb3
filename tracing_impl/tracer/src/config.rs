//! What the caller chooses, and what it says about its hardware.

use std::path::PathBuf;
use std::time::Duration;

/// Which back ends run, and how.
#[derive(Clone, Debug)]
pub struct Config {
    pub nvtx_trace_dimension: Dimensions,
    pub nvtx_range_format: RangeFormat,
    /// Loads the LTTng provider library.
    pub lttng: bool,
    /// Runs the sampler at this period.
    pub sample_period: Option<Duration>,
    /// Where the sampler keeps its Prometheus files.
    pub metrics_dir: Option<PathBuf>,
    /// Where sysfs is mounted.
    pub sysfs_root: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            nvtx_trace_dimension: Dimensions {
                per_dev: true,
                per_comm: false,
            },
            nvtx_range_format: RangeFormat::Compact,
            lttng: false,
            sample_period: None,
            metrics_dir: None,
            sysfs_root: "/sys".into(),
        }
    }
}

/// Which NVTX domains exist. Neither is `NONE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    /// One domain for each device and rail.
    pub per_dev: bool,
    /// One domain for each comm.
    pub per_comm: bool,
}

/// How NVTX events are titled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeFormat {
    /// `Send`
    Compact,
    /// `Send:#dev=0,peer=node1:4242,size=64K#`
    Verbose,
}

/// One NIC of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    /// Its name under `class/net`, `class/infiniband` or `class/cxi` of sysfs.
    pub nic: String,
}
