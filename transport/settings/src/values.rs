//! The kinds of value a setting takes, each with its parser and its description.

use std::{ops::RangeInclusive, path::PathBuf, time::Duration};

use humantime::format_duration;

/// Drops the spaces, line ends and quotes that env files and job scripts leave around a value.
pub fn clean(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''))
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size; write it like 4096, 8k, 8 KiB, 1M or 0x2000")]
pub struct SizeError(String);

/// Reads a byte count. Every suffix is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, SizeError> {
    let lower = clean(text).to_ascii_lowercase();
    let bytes = match lower.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => parse_size::Config::new()
            .with_binary()
            .parse_size(&lower)
            .ok(),
    };
    bytes
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| SizeError(text.to_owned()))
}

/// Reads a time such as `250ms` or `30 min`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let lower = clean(text).to_ascii_lowercase();
    match lower.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&lower).ok(),
    }
}

fn parse_whole(text: &str) -> Option<u64> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "y" => Some(true),
        "false" | "off" | "no" | "n" | "none" => Some(false),
        number => parse_whole(number).map(|n| n != 0),
    }
}

type Parser<T> = Box<dyn Fn(&str) -> Option<T>>;

/// A kind of value.
pub struct Kind<T> {
    /// Completes the sentence "it takes ...".
    pub takes: String,
    pub parse: Parser<T>,
}

/// A kind of value with its default.
pub struct Setting<T> {
    pub kind: Kind<T>,
    pub default: T,
    pub default_text: String,
}

impl<T: 'static> Kind<T> {
    pub fn new(takes: impl Into<String>, parse: impl Fn(&str) -> Option<T> + 'static) -> Self {
        let (takes, parse) = (takes.into(), Box::new(parse));
        Self { takes, parse }
    }

    /// The default is written as a user would write it, so the page cannot disagree with it.
    pub fn or(self, default: &str) -> Setting<T> {
        Setting {
            default: (self.parse)(default).expect("a default is a valid value"),
            default_text: format!("`{default}`"),
            kind: self,
        }
    }

    /// `None` unless set; `behaviour` says what happens then.
    pub fn or_unset(self, behaviour: &str) -> Setting<Option<T>> {
        Setting {
            kind: Kind::new(self.takes, move |text| (self.parse)(text).map(Some)),
            default: None,
            default_text: behaviour.to_owned(),
        }
    }

    /// Also takes `off` or `0`, as `None`.
    pub fn or_off(self) -> Setting<Option<T>> {
        let parse = move |text: &str| match parse_switch(text) {
            Some(false) => Some(None),
            _ => (self.parse)(text).map(Some),
        };
        Kind::new(format!("{}, or off", self.takes), parse).or("off")
    }
}

pub fn switch() -> Kind<bool> {
    Kind::new("on or off", parse_switch)
}

pub fn whole<T: TryFrom<u64> + 'static>(range: RangeInclusive<u64>) -> Kind<T> {
    let takes = format!("a whole number from {} to {}", range.start(), range.end());
    Kind::new(takes, move |text| {
        parse_whole(text)
            .filter(|n| range.contains(n))?
            .try_into()
            .ok()
    })
}

/// Counts of entries take the suffixes of sizes.
pub fn entries() -> Kind<usize> {
    Kind::new("a count from 1 to 16M", |text| {
        parse_size(text).ok().filter(|n| (1..=16 << 20).contains(n))
    })
}

pub fn size() -> Kind<usize> {
    Kind::new("a size from 1 byte to 1024 GiB", |text| {
        parse_size(text).ok().filter(|n| (1..=1 << 40).contains(n))
    })
}

pub fn size_or_disabled() -> Kind<i64> {
    Kind::new(
        "a size up to 2 GiB, or -1 for off",
        |text| match parse_size(text) {
            Ok(bytes) => i64::try_from(bytes).ok().filter(|&n| n <= 2 << 30),
            Err(_) => (text == "-1" || parse_switch(text) == Some(false)).then_some(-1),
        },
    )
}

pub fn microseconds() -> Kind<f32> {
    Kind::new("microseconds, from 0 to 1000000", |text| {
        let with_unit = || parse_duration(text).map(|time| time.as_nanos() as f32 / 1e3);
        let micros = text.parse().ok().or_else(with_unit)?;
        (0.0..=1e6).contains(&micros).then_some(micros)
    })
}

/// The upper bound keeps every deadline far from overflowing a clock.
pub fn time(least_ms: u64) -> Kind<Duration> {
    let range = Duration::from_millis(least_ms)..=Duration::from_secs(30 * 24 * 3600);
    let takes = format!("a time from {} to 30 days", format_duration(*range.start()));
    Kind::new(takes, move |text| {
        parse_duration(text).filter(|time| range.contains(time))
    })
}

pub fn text() -> Kind<String> {
    Kind::new("text", |text| (!text.is_empty()).then(|| text.to_owned()))
}

pub fn path() -> Kind<PathBuf> {
    Kind::new("a path", |text| (!text.is_empty()).then(|| text.into()))
}

pub fn list_items(text: &str) -> impl Iterator<Item = &str> {
    let separator = |c: char| c == ',' || c.is_whitespace();
    text.split(separator)
        .map(clean)
        .filter(|item| !item.is_empty())
}

pub fn names() -> Kind<Vec<String>> {
    Kind::new("names with commas between", |text| {
        Some(list_items(text).map(str::to_owned).collect())
    })
}

/// Compares keywords, ignoring letter case, `_` and `-`.
pub fn same_word(a: &str, b: &str) -> bool {
    a.replace(['_', '-'], "")
        .eq_ignore_ascii_case(&b.replace(['_', '-'], ""))
}

pub fn one_of<T: Copy>(choices: &'static [(&str, T)]) -> Kind<T> {
    let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
    Kind::new(words.join(" or "), move |text| {
        let choice = choices.iter().find(|(word, _)| same_word(word, text))?;
        Some(choice.1)
    })
}
