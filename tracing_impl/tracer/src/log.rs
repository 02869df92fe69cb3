//! Routes the `tracing` crate's messages to NCCL's logger.

use std::ffi::{CString, c_int};
use std::fmt::{self, Write};
use std::sync::{PoisonError, RwLock};

use nccl_net_sys::log::{self, Logger};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

static LOGGER: RwLock<Option<Logger>> = RwLock::new(None);

/// Sends `error!`, `warn!`, `info!` and `debug!` to `logger` from now on; `None` drops them.
/// The logger must stay callable until it is replaced.
pub fn install(logger: Option<Logger>) {
    *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = logger;
    // A cdylib has its own copy of this global. Every call after the first finds it set.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Nccl));
}

struct Nccl;

impl<S: Subscriber> Layer<S> for Nccl {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(logger) = *LOGGER.read().unwrap_or_else(PoisonError::into_inner) else {
            return;
        };
        let metadata = event.metadata();
        // NCCL's default mask hides what is flagged NET alone.
        let (level, flags) = match *metadata.level() {
            Level::ERROR | Level::WARN => (log::WARN, log::ALL),
            Level::INFO => (log::INFO, log::INIT | log::NET),
            _ => (log::INFO, log::NET),
        };
        let mut text = String::from("NET/OFI");
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let file = c_string(metadata.file().unwrap_or_default());
        let line = metadata.line().unwrap_or_default() as c_int;
        let text = c_string(&text);
        // SAFETY: the strings outlive the call, and "%s" takes exactly one.
        unsafe {
            logger(
                level,
                flags,
                file.as_ptr(),
                line,
                c"%s".as_ptr(),
                text.as_ptr(),
            )
        };
    }
}

/// `text` for C, with any NUL spelled out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
