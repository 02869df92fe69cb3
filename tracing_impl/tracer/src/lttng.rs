//! Loads the LTTng provider library and fires its tracepoints.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::Library;
use ofi_tracing_events::{EVENTS, Event};

use crate::Error;
use crate::log::c_string;

pub(crate) const LIBRARY: &str = "libofi_nccl_lttng.so";
const ENTRY: &str = "ofi_nccl_tracepoint_v1";

type Find = unsafe extern "C" fn(name: *const c_char) -> *const c_void;
type Fire = unsafe extern "C" fn(record: *const Record);
type FireSample = unsafe extern "C" fn(title: *const c_char, value: u64);

/// `struct record` of the provider.
#[repr(C)]
pub(crate) struct Record {
    pub peer: *const c_char,
    pub comm: u64,
    pub request: u64,
    pub dev: i32,
    /// -1 for none.
    pub rail: i32,
    pub size: u32,
    pub seq: u32,
}

pub(crate) struct Lttng {
    /// The tracepoints of each event, in the order of `EVENTS`.
    events: Vec<Vec<Fire>>,
    sample: FireSample,
}

impl Lttng {
    pub fn load() -> Result<Self, Error> {
        let beside = own_path().map(|path| path.with_file_name(LIBRARY));
        let path = beside
            .filter(|path| path.exists())
            .unwrap_or(LIBRARY.into());
        // liblttng-ust starts threads, so it can never be unloaded.
        let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
        // SAFETY: its constructors only register the provider with LTTng.
        let library = unsafe { Library::open(Some(&path), flags) }
            .map_err(|error| Error::LttngLoad(error.to_string()))?;
        // SAFETY: the entry's name stands for this signature.
        let entry = unsafe { library.get::<Find>(ENTRY.as_bytes()) }
            .map_err(|_| Error::LttngLacks(ENTRY))?;
        let find = |name: &'static str| {
            // SAFETY: the name is a C string.
            let function = unsafe { entry(c_string(name).as_ptr()) };
            (!function.is_null())
                .then_some(function)
                .ok_or(Error::LttngLacks(name))
        };
        // SAFETY: every tracepoint of an event has this signature, and stays loaded.
        let fire = |function| unsafe { mem::transmute::<*const c_void, Fire>(function) };
        let tracepoints = |event: &Event| {
            event
                .tracepoints
                .iter()
                .map(|name| find(name).map(fire))
                .collect()
        };
        Ok(Self {
            events: EVENTS.iter().map(tracepoints).collect::<Result<_, _>>()?,
            // SAFETY: `Sample` has this signature, and stays loaded.
            sample: unsafe { mem::transmute::<*const c_void, FireSample>(find("Sample")?) },
        })
    }

    /// # Safety
    /// `record.peer` is a C string.
    pub unsafe fn fire(&self, event: &Event, tracepoint: usize, record: &Record) {
        // SAFETY: the caller's promise.
        unsafe { self.events[event.index][tracepoint](record) }
    }

    pub fn sample(&self, title: &str, value: u64) {
        // SAFETY: the title is a C string that outlives the call.
        unsafe { (self.sample)(c_string(title).as_ptr(), value) }
    }
}

/// The file that this code was loaded from, with links followed.
fn own_path() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info`, with a C string for the name, unless it returns 0.
    let name = unsafe {
        if libc::dladdr(own_path as *const c_void, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    Path::new(OsStr::from_bytes(name.to_bytes()))
        .canonicalize()
        .ok()
}
