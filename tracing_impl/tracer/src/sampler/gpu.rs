//! GPU memory and PCIe counters, through NVML.

use nvml_wrapper::enum_wrappers::device::PcieUtilCounter;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Metric, Sample, Skipped, Value};

type Read = fn(&Device<'_>) -> Result<Value, NvmlError>;

const READINGS: [(Metric, Read); 8] = [
    (
        Metric("gpu_memory_used_bytes", "GPU memory in use"),
        |gpu| Ok(Value::Gauge(gpu.memory_info()?.used)),
    ),
    (
        Metric("gpu_memory_size_bytes", "GPU memory installed"),
        |gpu| Ok(Value::Gauge(gpu.memory_info()?.total)),
    ),
    (
        Metric(
            "gpu_bar1_used_bytes",
            "GPU memory mapped for other PCIe devices",
        ),
        |gpu| Ok(Value::Gauge(gpu.bar1_memory_info()?.used)),
    ),
    (
        Metric(
            "gpu_pcie_tx_bytes_per_second",
            "PCIe traffic out of the GPU",
        ),
        |gpu| throughput(gpu, PcieUtilCounter::Send),
    ),
    (
        Metric("gpu_pcie_rx_bytes_per_second", "PCIe traffic into the GPU"),
        |gpu| throughput(gpu, PcieUtilCounter::Receive),
    ),
    (
        Metric("gpu_pcie_replays", "PCIe packets sent again"),
        |gpu| Ok(Value::Counter(gpu.pcie_replay_counter()?.into())),
    ),
    (
        Metric(
            "gpu_pcie_link_generation",
            "The PCIe link's present generation",
        ),
        |gpu| Ok(Value::Gauge(gpu.current_pcie_link_gen()?.into())),
    ),
    (
        Metric(
            "gpu_pcie_link_width",
            "The PCIe link's present number of lanes",
        ),
        |gpu| Ok(Value::Gauge(gpu.current_pcie_link_width()?.into())),
    ),
];

/// NVML measures for 20 ms, and answers in KB/s.
fn throughput(gpu: &Device<'_>, counter: PcieUtilCounter) -> Result<Value, NvmlError> {
    Ok(Value::Gauge(
        u64::from(gpu.pcie_throughput(counter)?) * 1024,
    ))
}

/// The node's GPUs: none, if NVML does not load.
pub(super) struct Gpus(Option<Nvml>);

impl Gpus {
    pub fn open(skipped: &mut Skipped) -> Self {
        Self(skipped.check("GPU counters", Nvml::init()))
    }

    pub fn sample(&self, skipped: &mut Skipped) -> Vec<Sample> {
        let mut samples = Vec::new();
        let Some(nvml) = &self.0 else {
            return samples;
        };
        for index in 0..skipped
            .check("GPU counters", nvml.device_count())
            .unwrap_or(0)
        {
            let Some(gpu) = skipped.check(format_args!("GPU {index}"), nvml.device_by_index(index))
            else {
                continue;
            };
            for (metric, read) in READINGS {
                let value = skipped.check(format_args!("{} of GPU {index}", metric.0), read(&gpu));
                let labels = vec![("gpu", index.to_string())];
                samples.extend(value.map(|value| Sample {
                    metric,
                    labels,
                    value,
                }));
            }
        }
        samples
    }
}
