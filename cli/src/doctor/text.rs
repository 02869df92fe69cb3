//! The report for people: the first host in full, the links in brief, and every problem.

use super::environment::{DEFAULT, Setting};
use super::links::{self, Link};
use super::problem::{Problem, Severity};
use super::survey::{Device, Rail, Survey};
use super::{Host, Report};

/// With more links than this, only the slowest are listed.
const LISTED_LINKS: usize = 16;

#[derive(Default)]
struct Page(String);

impl Page {
    /// Later lines go under the first.
    fn row(&mut self, label: &str, lines: impl IntoIterator<Item = String>) {
        for (index, line) in lines.into_iter().enumerate() {
            let label = if index == 0 { label } else { "" };
            self.0 += &format!("{label:12}{}\n", printable(&line));
        }
    }
}

pub(super) fn render(report: &Report, all_settings: bool) -> String {
    let mut page = Page::default();
    page.host(&report.hosts[0], all_settings);
    if report.hosts.len() > 1 {
        page.links(report);
    }
    let problems = problems(report);
    for (problem, hosts) in &problems {
        page.0.push('\n');
        let label = match problem.severity {
            Severity::Error => "ERROR",
            Severity::Warning => "warning",
        };
        page.row(label, [problem.what.clone()]);
        if report.hosts.len() > 1 && !hosts.is_empty() {
            page.row("  on", [hosts.join(", ")]);
        }
        page.row("  remedy", [problem.remedy.clone()]);
    }
    let is_error = |(problem, _): &&(&Problem, _)| problem.severity == Severity::Error;
    let errors = problems.iter().filter(is_error).count();
    match (errors, problems.len() - errors) {
        (0, 0) => page.0 + "\nNo problems found.",
        (errors, warnings) => page.0 + &format!("\nErrors: {errors}. Warnings: {warnings}."),
    }
}

/// Each problem once, with the hosts that have it. Errors come last, where the eye ends up.
fn problems(report: &Report) -> Vec<(&Problem, Vec<&str>)> {
    let mut all: Vec<(&Problem, Vec<&str>)> = Vec::new();
    for host in &report.hosts {
        for problem in &host.problems {
            match all.iter_mut().find(|(known, _)| *known == problem) {
                Some((_, hosts)) => hosts.push(&host.name),
                None => all.push((problem, vec![&host.name])),
            }
        }
    }
    all.extend(report.problems.iter().map(|problem| (problem, Vec::new())));
    all.sort_by_key(|(problem, _)| problem.severity);
    all
}

impl Page {
    fn host(&mut self, host: &Host, all_settings: bool) {
        let (machine, selection) = (&host.machine, &host.selection);
        self.row("Host", [format!("{}, Linux {}", host.name, machine.kernel)]);
        let chosen = selection.library.clone().unwrap_or("no plugin".into());
        let others = selection
            .passed_over
            .iter()
            .map(|why| format!("passed over: {why}"));
        self.row("NCCL uses", [chosen].into_iter().chain(others));
        if let Some(survey) = &host.plugin {
            self.plugin(survey);
        }
        self.row("GPUs", [listed(&machine.gpus)]);
        self.row("Drivers", [listed(&machine.modules)]);
        let limit = |limit: Option<u64>| limit.map_or("unlimited".into(), |n| n.to_string());
        let memlock = limit(machine.memlock_bytes.map(|bytes| bytes >> 10));
        let (files, cores) = (limit(machine.open_files), machine.cores);
        self.row(
            "Limits",
            [format!(
                "memlock (KiB) {memlock}, open files {files}, cores {cores}"
            )],
        );
        let (shown, hidden): (Vec<_>, Vec<_>) =
            (host.settings.iter()).partition(|it| all_settings || it.source != DEFAULT);
        let more = format!("{} more at their defaults; --all lists them", hidden.len());
        let more = (!hidden.is_empty()).then_some(more);
        self.row("Settings", shown.into_iter().map(setting).chain(more));
        let loopback = host.loopback_bytes_per_second;
        let passed = loopback.map(|speed| format!("data intact, {}", rate(speed)));
        self.row("Loopback", [passed.unwrap_or("no transfer".into())]);
    }

    fn plugin(&mut self, survey: &Survey) {
        let Survey {
            path,
            version,
            name,
            table,
            ..
        } = survey;
        let identity = format!("ofi-nccl {version}, named {name}, tables up to v{table}");
        let started = survey.failure.is_none();
        self.row(
            "Plugin",
            [path.clone()]
                .into_iter()
                .chain(started.then_some(identity)),
        );
        let libfabric = survey.libfabric.as_ref().map(|found| {
            let providers = Vec::from_iter(found.providers.iter().cloned());
            vec![
                format!("{} ({})", found.version, found.path),
                format!("providers: {}", listed(&providers)),
            ]
        });
        self.row("libfabric", libfabric.unwrap_or(vec!["not found".into()]));
        let Some(first) = survey.devices.first() else {
            return;
        };
        let Survey {
            provider,
            protocol,
            platform,
            ..
        } = survey;
        self.row(
            "Transport",
            [format!("{provider}, {protocol}, {platform} platform")],
        );
        let skipped = survey
            .skipped
            .iter()
            .flat_map(|list| list.split_inclusive("), "));
        let skipped = skipped.map(|one| format!("skipped {}", one.trim_end_matches(", ")));
        self.row("Devices", survey.devices.iter().map(device).chain(skipped));
        let state = |on| if on { "on" } else { "off" };
        let (gpudirect, dmabuf) = (state(first.gpudirect), state(first.dmabuf));
        self.row("GPUDirect", [format!("{gpudirect}, DMA-BUF {dmabuf}")]);
    }

    fn links(&mut self, report: &Report) {
        let median = links::median(&report.links).map_or("none".into(), rate);
        let (links, hosts) = (report.links.len(), report.hosts.len());
        let mut sorted: Vec<_> = report.links.iter().collect();
        let speed = |link: &Link| link.bytes_per_second.unwrap_or(0.0);
        sorted.sort_by(|a, b| speed(a).total_cmp(&speed(b)));
        let slowest = sorted.iter().take(LISTED_LINKS).map(|link| {
            let [from, to] = [&link.from, &link.to].map(|end| end.label(&report.hosts));
            let state = link.bytes_per_second.map_or("blocked".into(), rate);
            format!("{state:>10}  {from} to {to}")
        });
        let summary = format!("{links} between {hosts} hosts, median {median}; the slowest first:");
        self.row("Links", [summary].into_iter().chain(slowest));
    }
}

fn device(device: &Device) -> String {
    let rail = |rail: &Rail| match rail.address {
        Some((ip, prefix)) => format!("{} {ip}/{prefix}", rail.nic),
        None => rail.nic.clone(),
    };
    let rails = Vec::from_iter(device.rails.iter().map(rail)).join(", ");
    let gbps = f64::from(device.speed_mbps) / 1e3;
    let gpus = match &device.gpus[..] {
        [] => String::new(),
        gpus => format!("; closest GPUs {}", gpus.join(", ")),
    };
    format!("{}: {gbps} Gbit/s; rails {rails}{gpus}", device.name)
}

fn setting(setting: &Setting) -> String {
    let Setting {
        name,
        value,
        source,
        ignored,
    } = setting;
    let note = ignored
        .as_ref()
        .map_or(String::new(), |why| format!("; {why}"));
    format!("{name}={value}  ({source}{note})")
}

fn listed(items: &[String]) -> String {
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}

/// Spells out control characters, so that a value cannot break a line or steer the terminal.
fn printable(text: &str) -> String {
    let shown = |c: char| {
        if c.is_control() {
            c.escape_debug().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(shown).collect()
}

pub fn rate(bytes_per_second: f64) -> String {
    match bytes_per_second {
        1e9.. => format!("{:.2} GB/s", bytes_per_second / 1e9),
        _ => format!("{:.1} MB/s", bytes_per_second / 1e6),
    }
}
