//! Which library NCCL would end up with, by the steps of its `ncclNetInit`.

use serde::{Deserialize, Serialize};

use super::environment::Environment;
use super::probe::Probe;
use super::problem::Problem;
use super::survey::Survey;
use crate::library;
use crate::select::{MAX_PATH, NET_NAME, NET_VARIABLE, PLUGIN_VARIABLE};

const SELECT: &str = "start the job, and this check, with `ofi-nccl run -- ...`, or after \
                      `eval \"$(ofi-nccl env)\"`";

#[derive(Default, Serialize, Deserialize)]
pub struct Selection {
    /// The file whose plugin NCCL would use.
    pub library: Option<String>,
    /// Why each name before it was passed over.
    pub passed_over: Vec<String>,
}

/// A process in which ofi-nccl is loaded, whether or not it started.
pub struct Loaded {
    pub probe: Probe,
    pub survey: Survey,
}

/// Also returns the copy of ofi-nccl to examine: one that NCCL tried, or else this program's.
pub fn choose(
    environment: &Environment,
    problems: &mut Vec<Problem>,
) -> (Selection, Option<Loaded>) {
    let net = environment.get(NET_VARIABLE);
    let (mut selection, mut ours) = (Selection::default(), None);
    let mut remedy = SELECT.to_owned();
    for entry in entries(environment.get(PLUGIN_VARIABLE)) {
        let Some(loaded) = open(environment, &entry, &mut selection.passed_over) else {
            continue;
        };
        let Survey { path, name, .. } = &loaded.survey;
        let other_net = net.as_ref().filter(|net| !net.eq_ignore_ascii_case(name));
        if let Some(net) = other_net {
            let why = format!("{path} is called {name}, but {NET_VARIABLE} is {net:?}");
            selection.passed_over.push(why);
        } else if loaded.survey.failure.is_some() {
            selection.passed_over.push(format!("{path} does not start"));
        } else {
            selection.library = Some(path.clone());
        }
        if loaded.survey.is_ofi_nccl {
            remedy = match other_net {
                Some(_) => format!("set {NET_VARIABLE}={NET_NAME}, as `ofi-nccl run` does"),
                None => "put right what stops the plugin, which follows".into(),
            };
            ours = Some(loaded);
        }
        if selection.library.is_some() {
            break;
        }
    }

    let own_path = ours.as_ref().map(|loaded| &loaded.survey.path);
    problems.extend(match &selection.library {
        None => Some(Problem::error(without_plugin(net.as_deref()), remedy)),
        Some(other) if Some(other) != own_path => Some(Problem::error(
            format!("NCCL would use {other}, which is not ofi-nccl"),
            SELECT,
        )),
        Some(_) => net.is_none().then(|| {
            Problem::warning(
                format!("{NET_VARIABLE} is not set, so if the plugin ever fails to start, NCCL goes on without it"),
                format!("set {NET_VARIABLE}={NET_NAME}, as `ofi-nccl run` does"),
            )
        }),
    });
    let examined = ours.or_else(|| bundled(environment, problems));
    (selection, examined)
}

fn without_plugin(net: Option<&str>) -> String {
    let is_built_in = |net: &str| {
        ["IB", "Socket"]
            .iter()
            .any(|own| own.eq_ignore_ascii_case(net))
    };
    match net {
        Some(net) if !is_built_in(net) => {
            format!("NCCL would fail, since no plugin gives it the network {net:?}")
        }
        _ => "NCCL would use no plugin, and run on sockets or its own InfiniBand transport".into(),
    }
}

fn entries(variable: Option<String>) -> Vec<String> {
    match variable {
        None => vec!["libnccl-net.so".into()],
        Some(none) if none.eq_ignore_ascii_case("none") => Vec::new(),
        Some(list) => (list.split(','))
            .filter(|entry| (1..=MAX_PATH).contains(&entry.len()))
            .map(String::from)
            .collect(),
    }
}

/// Tries `entry` as a file's name, and then as the suffix of one.
fn open(environment: &Environment, entry: &str, failures: &mut Vec<String>) -> Option<Loaded> {
    let is_file_name = entry.contains('/') || entry.starts_with("lib") && entry.ends_with(".so");
    let expanded = (!is_file_name).then(|| format!("libnccl-net-{entry}.so"));
    let mut reasons = Vec::new();
    for name in [entry.to_owned()].into_iter().chain(expanded) {
        match Probe::load(environment, &name, &[]) {
            Ok(loaded) => return Some(loaded),
            Err(why) => reasons.push(format!("{why:#}")),
        }
    }
    failures.extend(reasons);
    None
}

fn bundled(environment: &Environment, problems: &mut Vec<Problem>) -> Option<Loaded> {
    let loaded =
        library::find(None).and_then(|path| Probe::load(environment, &path.to_string_lossy(), &[]));
    let broken = |why| Problem::error(format!("{why:#}"), "install ofi-nccl again");
    loaded.map_err(|why| problems.push(broken(why))).ok()
}
