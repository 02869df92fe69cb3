//! The logger that NCCL passes to `init`.

use core::ffi::{c_char, c_int, c_ulong};

/// `ncclDebugLogger_t`. The format is `printf`'s, so pass text through `"%s"`.
pub type Logger = unsafe extern "C" fn(
    level: Level,
    flags: Flags,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    ...
);

/// `ncclDebugLogLevel`.
pub type Level = c_int;
pub const NONE: Level = 0;
pub const VERSION: Level = 1;
pub const WARN: Level = 2;
pub const INFO: Level = 3;
pub const ABORT: Level = 4;
pub const TRACE: Level = 5;

/// A set of `ncclDebugLogSubSys` bits, which `NCCL_DEBUG_SUBSYS` filters.
pub type Flags = c_ulong;
pub const INIT: Flags = 0x1;
pub const NET: Flags = 0x10;
pub const TUNING: Flags = 0x40;
pub const ENV: Flags = 0x80;
pub const REG: Flags = 0x2000;
pub const ALL: Flags = !0;
