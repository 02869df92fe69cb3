//! From environment variables to [`Settings`].

use std::{collections::BTreeMap, ffi::OsString, fmt, time::Duration};

use crate::{PREFIX, Settings, no_effect, table, values::clean};

/// A value that its setting does not take.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: it takes {takes}")]
pub struct Error {
    pub name: String,
    pub value: String,
    pub takes: String,
}

/// A variable that was set and changed nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notice {
    /// One of aws-ofi-nccl's; worth a line of information.
    NoEffect { name: String, reason: &'static str },
    /// Probably a slip; worth a warning.
    Unknown { name: String, nearest: String },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoEffect { name, reason } => write!(f, "{name} has no effect here: {reason}"),
            Self::Unknown { name, nearest } => write!(
                f,
                "{} is not a setting and is ignored; the nearest is {nearest}",
                name.escape_debug()
            ),
        }
    }
}

impl Settings {
    /// Reads the settings from `vars`, usually [`std::env::vars_os`].
    pub fn parse(
        vars: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<Notice>), Error> {
        let vars: BTreeMap<_, _> = (vars.into_iter())
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
            .collect();
        let rows = table::rows();
        let no_effect: BTreeMap<_, _> = no_effect::variables().collect();
        let (mut settings, mut notices) = (Self::default(), Vec::new());

        for (name, value) in &vars {
            let proper = clean(name).to_ascii_uppercase();
            // Of two spellings of one name, the proper one counts.
            let shadowed = proper != *name && vars.contains_key(&proper);
            let name = name.clone();
            if let Some(row) = rows.iter().find(|row| row.name == proper && !shadowed) {
                settings.assign(row, name, value)?;
            } else if let Some(reason) = no_effect.get(&proper) {
                notices.push(Notice::NoEffect { name, reason });
            } else if proper.starts_with(PREFIX) {
                let known = rows.iter().map(|row| &row.name).chain(no_effect.keys());
                let nearest = nearest(&proper, known);
                notices.push(Notice::Unknown { name, nearest });
            }
        }
        if settings.metrics_dir.is_some() {
            settings.sample_period.get_or_insert(Duration::from_secs(1));
        }
        Ok((settings, notices))
    }

    fn assign(&mut self, row: &table::Row, name: String, value: &OsString) -> Result<(), Error> {
        let takes = match value.to_str().map(clean) {
            // An empty value leaves the default, unless it means something, as for a list.
            Some(text) if (row.assign)(self, text).is_some() || text.is_empty() => return Ok(()),
            Some(_) => row.takes.clone(),
            None => format!("{}, in UTF-8", row.takes),
        };
        let value = value.to_string_lossy().into_owned();
        Err(Error { name, value, takes })
    }
}

/// Compares letter pairs, which also finds a name whose words were swapped or cut short.
fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> String {
    let likeness = |other: &str| {
        let [a, b] = [name, other].map(|name| name.trim_start_matches(PREFIX));
        strsim::sorensen_dice(a, b) + strsim::normalized_damerau_levenshtein(a, b)
    };
    let best = known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.cloned().unwrap_or_default()
}
