//! The logger that plugins are given. It prints to stderr up to the level that `NCCL_DEBUG`
//! names, warnings if it is unset, whatever the subsystem.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

pub use nccl_net_sys::log::*;

unsafe extern "C" {
    fn nccl_net_host_log(
        level: Level,
        flags: Flags,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

/// What to pass to a table's `init`.
pub const LOGGER: Logger = nccl_net_host_log;

/// By level.
const NAMES: [&str; 6] = ["NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE"];

static PRINTED: LazyLock<Level> = LazyLock::new(|| {
    let asked = std::env::var("NCCL_DEBUG").unwrap_or_default();
    let level = NAMES
        .iter()
        .position(|name| name.eq_ignore_ascii_case(asked.trim()));
    level.map_or(WARN, |level| level as Level)
});

type Lines = Arc<Mutex<Vec<Line>>>;
static CAPTURES: Mutex<Vec<Lines>> = Mutex::new(Vec::new());

/// One call of the logger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub level: Level,
    pub flags: Flags,
    pub text: String,
}

/// While it lives, keeps every line that any plugin in this process logs, at any level.
#[derive(Debug)]
pub struct Capture(Lines);

impl Capture {
    pub fn start() -> Self {
        let lines = Lines::default();
        lock(&CAPTURES).push(lines.clone());
        Self(lines)
    }

    pub fn lines(&self) -> Vec<Line> {
        lock(&self.0).clone()
    }

    /// The text of the lines logged at exactly `level`.
    pub fn at(&self, level: Level) -> Vec<String> {
        let lines = self.lines().into_iter();
        lines
            .filter(|line| line.level == level)
            .map(|line| line.text)
            .collect()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        lock(&CAPTURES).retain(|lines| !Arc::ptr_eq(lines, &self.0));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[unsafe(no_mangle)]
extern "C" fn nccl_net_host_wants(level: Level) -> bool {
    level <= *PRINTED || !lock(&CAPTURES).is_empty()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nccl_net_host_emit(level: Level, flags: Flags, text: *const c_char) {
    // SAFETY: log.c passes the string that it has just formatted.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if level <= *PRINTED {
        let name = NAMES.get(level as usize).unwrap_or(&"LOG");
        // One write, so that the lines of several ranks do not mix.
        let line = format!("[{}] NCCL {name} {text}\n", std::process::id());
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    for lines in lock(&CAPTURES).iter() {
        lock(lines).push(Line {
            level,
            flags,
            text: text.to_string(),
        });
    }
}
