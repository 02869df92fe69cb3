//! One line for each thing the provider saw, appended to the file that `STRICT_RECORD` names.

use std::fmt::Arguments;
use std::io::Write;

use crate::settings::settings;

pub fn append(event: &str, fields: Arguments) {
    if let Some(mut file) = settings().record.as_ref() {
        // One write a line keeps processes from interleaving, and survives a kill.
        let line = format!("event={event} pid={} {fields}\n", std::process::id());
        file.write_all(line.as_bytes())
            .expect("cannot write to STRICT_RECORD");
    }
}

macro_rules! record {
    ($event:expr, $($fields:tt)+) => {
        $crate::record::append($event, format_args!($($fields)+))
    };
}
pub(crate) use record;
