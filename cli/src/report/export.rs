//! Reads the SQLite export of nsys.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ofi_tracing_events::{EVENTS, Event, nvtx};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row};

use super::HOW_TO_RECORD;
use super::trace::{Record, Route, Trace};

// Values of `eventType`.
const CATEGORY_NAME: i64 = 33;
const MARK: i64 = 34;
const START_END_RANGE: i64 = 60;
const DOMAIN_CREATE: i64 = 75;

/// `globalTid` packs the process id above a 24-bit thread id.
const EVENTS_OF_TWO_TYPES: &str = "
    SELECT eventType, globalTid >> 24 & 0xffffff, ifnull(domainId, 0), ifnull(category, 0),
           coalesce(text, value, ''), start, end, ifnull(uint64Value, 0)
    FROM NVTX_EVENTS LEFT JOIN StringIds ON textId = id
    WHERE eventType IN (?1, ?2) AND globalTid IS NOT NULL";

/// A process, one of its domains, and a category there.
type Track = (i64, i64, i64);

pub fn is_sqlite(path: &Path) -> bool {
    let mut magic = [0; 16];
    path.is_file()
        && File::open(path).is_ok_and(|mut file| file.read_exact(&mut magic).is_ok())
        && &magic == b"SQLite format 3\0"
}

/// Adds the file's events to `trace`, and returns how many there were.
pub fn read(path: &Path, trace: &mut Trace) -> Result<usize> {
    let name = path.display();
    ensure!(
        path.is_file(),
        "{name} is not a file: name the .sqlite exports themselves"
    );
    File::open(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(
        is_sqlite(path),
        "{name} is not a SQLite export of nsys. Convert a .nsys-rep file with\n  \
         nsys export --type=sqlite FILE.nsys-rep\n{HOW_TO_RECORD}"
    );
    let damaged = || format!("{name} is damaged or incomplete: export it again");
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let database = Connection::open_with_flags(path, flags).with_context(damaged)?;
    let has = |table| database.table_exists(None, table).with_context(damaged);
    ensure!(
        has("StringIds")?,
        "{name} is a SQLite database, but not an export of nsys. {HOW_TO_RECORD}"
    );
    if !has("NVTX_EVENTS")? {
        return Ok(0);
    }
    Export::open(&database, trace)
        .and_then(|export| export.read_events(&database, trace))
        .with_context(damaged)
}

struct Export {
    host: String,
    /// When the capture began.
    epoch: i64,
    /// How long it ran. nsys ends the ranges that are still open there.
    duration: i64,
    /// The names of the domains to read, by process and id.
    domains: HashMap<(i64, i64), String>,
    categories: HashMap<Track, String>,
}

/// What the events with one title on one track are.
enum Meaning {
    Event(&'static Event, usize),
    NicCounter([String; 3]),
}

impl Export {
    fn open(database: &Connection, trace: &mut Trace) -> Result<Self> {
        let host = "SELECT value FROM TARGET_INFO_SYSTEM_ENV WHERE name = 'Hostname'";
        let host = database.query_row(host, [], |row| row.get(0)).optional()?;
        let epoch = "SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME";
        let duration = "SELECT max(duration) FROM ANALYSIS_DETAILS";
        let mut export = Self {
            host: host.unwrap_or_else(|| "unknown".to_owned()),
            epoch: database.query_row(epoch, [], |row| row.get(0))?,
            duration: database.query_row(duration, [], |row| row.get(0))?,
            domains: HashMap::new(),
            categories: HashMap::new(),
        };
        let mut query = database.prepare(EVENTS_OF_TWO_TYPES)?;
        let mut rows = query.query([DOMAIN_CREATE, CATEGORY_NAME])?;
        while let Some(row) = rows.next()? {
            let (track, name) = (track(row)?, title(row)?.into_owned());
            if row.get::<_, i64>(0)? == CATEGORY_NAME {
                export.categories.insert(track, name);
            } else if name.starts_with(nvtx::DOMAIN_PREFIX) {
                export.domains.insert((track.0, track.1), name);
            }
        }
        export.drop_second_dimension();
        // A rail that carried nothing still has its category.
        for &track in export.categories.keys() {
            if let Some(route) = export.route(track, "") {
                trace.lane(route);
            }
        }
        Ok(export)
    }

    /// With both dimensions on, each event is in the trace twice.
    fn drop_second_dimension(&mut self) {
        let of_device = |name: &str| nvtx::parse_device_domain(name).is_some();
        let devices = self.domains.iter().filter(|(_, name)| of_device(name));
        let per_dev: HashSet<i64> = devices.map(|(&(pid, _), _)| pid).collect();
        self.domains.retain(|(pid, _), name| {
            of_device(name) || name == nvtx::SAMPLES_DOMAIN || !per_dev.contains(pid)
        });
    }

    fn read_events(&self, database: &Connection, trace: &mut Trace) -> Result<usize> {
        let mut meanings = HashMap::<Track, HashMap<String, Option<Meaning>>>::new();
        let mut count = 0;
        let mut query = database.prepare(EVENTS_OF_TWO_TYPES)?;
        let mut rows = query.query([MARK, START_END_RANGE])?;
        while let Some(row) = rows.next()? {
            let (track, title) = (track(row)?, title(row)?);
            if !self.domains.contains_key(&(track.0, track.1)) {
                continue;
            }
            let known = meanings.entry(track).or_default();
            if !known.contains_key(&*title) {
                known.insert(title.to_string(), self.meaning(track, &title, trace));
            }
            let is_range = row.get::<_, i64>(0)? == START_END_RANGE;
            let start = self.epoch.saturating_add(row.get(5)?);
            let payload = row.get::<_, i64>(7)?.cast_unsigned();
            match &known[&*title] {
                // A range with a mark's title is there only to start captures.
                Some(Meaning::Event(event, lane)) if event.is_range() == is_range => {
                    let end = row.get::<_, Option<i64>>(6)?;
                    trace.lanes[*lane].records.push(Record {
                        event,
                        start,
                        end: end.map_or(start, |end| self.epoch.saturating_add(end).max(start)),
                        payload,
                        finished: !is_range || end.is_some_and(|end| end < self.duration),
                    });
                    count += 1;
                }
                Some(Meaning::NicCounter(counter)) => trace.sample(counter.clone(), start, payload),
                _ => {}
            }
        }
        Ok(count)
    }

    fn meaning(&self, track: Track, title: &str, trace: &mut Trace) -> Option<Meaning> {
        let (name, keys) = nvtx::split_title(title);
        if name == nvtx::NIC_METRIC {
            let value = |key| nvtx::value(keys, key);
            let counter = format!("{}/{}", value("group")?, value("counter")?);
            return Some(Meaning::NicCounter([
                self.host.clone(),
                value("nic")?.into(),
                counter,
            ]));
        }
        let event = EVENTS.iter().find(|event| event.title == name)?;
        Some(Meaning::Event(event, trace.lane(self.route(track, keys)?)))
    }

    /// From the keys of a verbose title, or else the category's name. aws-ofi-nccl has neither,
    /// but its domains' names give the rail.
    fn route(&self, track: Track, title_keys: &str) -> Option<Route> {
        let (pid, domain, _) = track;
        let domain = self.domains.get(&(pid, domain))?;
        let category = self.categories.get(&track).map_or("", String::as_str);
        let value = |key| nvtx::value(title_keys, key).or_else(|| nvtx::value(category, key));
        let number = |key| value(key)?.parse::<u32>().ok();
        let (device, rail) = match number("dev") {
            Some(device) => (device, number("rail")),
            None => nvtx::parse_device_domain(domain).map(|(device, rail)| (device, Some(rail)))?,
        };
        let text = |key| value(key).unwrap_or("unknown").to_owned();
        Some(Route {
            host: self.host.clone(),
            pid,
            device,
            rail: rail.map(|rail| (rail, text("nic"))),
            peer: text("peer"),
        })
    }
}

fn track(row: &Row) -> Result<Track> {
    Ok((row.get(1)?, row.get(2)?, row.get(3)?))
}

/// Other libraries' titles need not be UTF-8.
fn title<'row>(row: &'row Row) -> Result<std::borrow::Cow<'row, str>> {
    Ok(String::from_utf8_lossy(row.get_ref(4)?.as_bytes()?))
}
