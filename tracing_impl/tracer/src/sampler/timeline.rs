//! Puts samples into the trace.

use std::collections::HashMap;
use std::sync::Arc;

use ofi_tracing_events::nvtx as spelling;

use super::{Sample, Skipped, Value};
use crate::Dimensions;
use crate::lttng::Lttng;
use crate::nvtx::{Handle, Title};

/// The most series that get a registered title. cxi has over a thousand for each NIC.
const MAX_SERIES: usize = 32_768;

pub(super) struct Timeline {
    lttng: Option<Arc<Lttng>>,
    domain: Option<Handle>,
    /// Each series' title in `domain`, and its last value there.
    series: HashMap<String, (Title, Option<u64>)>,
}

impl Timeline {
    pub fn new(dimensions: Dimensions, lttng: Option<Arc<Lttng>>) -> Self {
        let nvtx = dimensions.per_dev || dimensions.per_comm;
        Self {
            lttng,
            domain: nvtx
                .then(|| Handle::create(spelling::SAMPLES_DOMAIN))
                .flatten(),
            series: HashMap::new(),
        }
    }

    pub fn is_recorded(&self) -> bool {
        self.lttng.is_some() || self.domain.is_some()
    }

    /// LTTng gets every value, so that each chunk of a rotated session stands alone. NVTX gets
    /// those that changed.
    pub fn record(&mut self, samples: &[Sample], skipped: &mut Skipped) {
        if !self.is_recorded() {
            return;
        }
        for sample in samples {
            let (Value::Counter(value) | Value::Gauge(value)) = sample.value else {
                continue;
            };
            let title = spelling::verbose_title(sample.metric.0, &spelling::keys(&sample.labels));
            if let Some(lttng) = &self.lttng {
                lttng.sample(&title, value);
            }
            skipped.check("further series in the NVTX trace", self.mark(title, value));
        }
    }

    fn mark(&mut self, title: String, value: u64) -> Result<(), String> {
        let Some(domain) = &self.domain else {
            return Ok(());
        };
        if self.series.len() == MAX_SERIES && !self.series.contains_key(&title) {
            return Err(format!("it holds {MAX_SERIES} already"));
        }
        let new = |title: &String| (domain.register(title), None);
        let (title, last) = self.series.entry(title).or_insert_with_key(new);
        if last.replace(value) != Some(value) {
            domain.mark(&title.attributes(value));
        }
        Ok(())
    }
}
