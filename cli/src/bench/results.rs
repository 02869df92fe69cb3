//! Collects the samples of every round, and presents their medians as a table or as JSON.

use std::fmt;
use std::path::PathBuf;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::HumanBytes;
use serde::Serialize;

use super::args::Plan;
use super::job::{Event, Identity, Metric, Sample, Unit};

/// A library, and what has been measured of it.
#[derive(Serialize)]
pub struct Contender {
    pub library: PathBuf,
    #[serde(flatten)]
    identity: Identity,
    #[serde(skip)]
    samples: Vec<Sample>,
}

impl Contender {
    pub fn new(library: PathBuf) -> Self {
        Self {
            library,
            identity: Identity::default(),
            samples: Vec::new(),
        }
    }

    pub fn note(&mut self, event: Event) {
        match event {
            Event::Loaded(identity) => self.identity = identity,
            Event::Measured(sample) => self.samples.push(sample),
            _ => {}
        }
    }

    fn figure(&self, like: &Sample) -> Figure {
        let samples = self
            .samples
            .iter()
            .filter(|sample| sample.metric == like.metric);
        let rounds: Vec<_> = samples.map(|sample| sample.value).collect();
        let median = median(rounds.clone());
        Figure {
            median,
            bytes_per_second: like.moved.map(|bytes| bytes / median),
            rounds,
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[derive(Serialize)]
pub struct Report<'a> {
    plugin: &'a Contender,
    baseline: Option<&'a Contender>,
    ranks: usize,
    connections: usize,
    window: usize,
    rounds: usize,
    results: Vec<Row<'a>>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    metric: &'a Metric,
    plugin: Figure,
    baseline: Option<Figure>,
    /// The baseline's cost over the plugin's.
    ratio: Option<f64>,
}

#[derive(Serialize)]
struct Figure {
    median: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes_per_second: Option<f64>,
    rounds: Vec<f64>,
}

impl<'a> Report<'a> {
    /// `contenders` are the plugin and perhaps the baseline, after the same cases.
    pub fn new(plan: &Plan, ranks: usize, rounds: usize, contenders: &'a [Contender]) -> Self {
        let (plugin, baseline) = (&contenders[0], contenders.get(1));
        let mut results: Vec<Row> = Vec::new();
        for sample in &plugin.samples {
            if results.iter().all(|row| *row.metric != sample.metric) {
                let (plugin, baseline) =
                    (plugin.figure(sample), baseline.map(|it| it.figure(sample)));
                let ratio = baseline
                    .as_ref()
                    .map(|baseline| baseline.median / plugin.median);
                let ratio = ratio.filter(|ratio| ratio.is_finite());
                results.push(Row {
                    metric: &sample.metric,
                    plugin,
                    baseline,
                    ratio,
                });
            }
        }
        Self {
            plugin,
            baseline,
            ranks,
            connections: plan.connections,
            window: plan.window,
            rounds,
            results,
        }
    }

    fn table(&self) -> Table {
        let mut header = vec!["benchmark", "size", "plugin", "GB/s"];
        if self.baseline.is_some() {
            header.extend(["baseline", "GB/s", "ratio"]);
        }
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(header);
        table.add_rows(self.results.iter().map(Row::cells));
        table
            .column_iter_mut()
            .take(1)
            .for_each(|column| _ = column.set_padding((0, 1)));
        table
            .column_iter_mut()
            .skip(1)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (role, contender) in [
            ("plugin:  ", Some(self.plugin)),
            ("baseline:", self.baseline),
        ] {
            if let Some(Contender {
                library,
                identity:
                    Identity {
                        name,
                        table,
                        device,
                    },
                ..
            }) = contender
            {
                writeln!(
                    f,
                    "{role} {} ({name}, v{table}, device {device})",
                    library.display()
                )?;
            }
        }
        let Self {
            ranks,
            connections,
            window,
            rounds,
            ..
        } = self;
        writeln!(
            f,
            "ranks {ranks}, connections {connections}, window {window}, rounds {rounds}\n"
        )?;
        write!(f, "{}", self.table().trim_fmt())?;
        if self
            .results
            .iter()
            .any(|row| row.metric.name == "allreduce")
        {
            write!(f, "\n\nEvery all-reduce result was checked and correct.")?;
        }
        if self.baseline.is_some() {
            write!(
                f,
                "\n\nA ratio is the baseline's median over the plugin's: above 1, the plugin wins."
            )?;
        }
        Ok(())
    }
}

impl Row<'_> {
    fn cells(&self) -> Vec<String> {
        let Metric {
            name,
            unit,
            size,
            comms,
        } = self.metric;
        let scale = size
            .map(exact_size)
            .or(comms.map(|comms| format!("{comms} comms")));
        let mut cells = vec![name.clone(), scale.unwrap_or_default()];
        for figure in [Some(&self.plugin), self.baseline.as_ref()]
            .into_iter()
            .flatten()
        {
            cells.push(match unit {
                Unit::Seconds => format!("{:.2} µs", figure.median * 1e6),
                Unit::Bytes => HumanBytes(figure.median as u64).to_string(),
            });
            cells.push(
                figure
                    .bytes_per_second
                    .map(|rate| format!("{:.3}", rate / 1e9))
                    .unwrap_or_default(),
            );
        }
        cells.extend(self.ratio.map(|ratio| format!("{ratio:.2}")));
        cells
    }
}

/// In the largest unit that needs no rounding, so that odd sizes show as such.
fn exact_size(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let exact = units
        .into_iter()
        .find(|(shift, _)| size != 0 && size.trailing_zeros() >= *shift);
    let (shift, unit) = exact.unwrap_or((0, "B"));
    format!("{} {unit}", size >> shift)
}
