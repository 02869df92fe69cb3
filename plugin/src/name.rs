//! The tables' name. NCCL compares it with `NCCL_NET` before `init`, so it is chosen at load.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The default, then the names that existing jobs ask for.
const NAMES: [&CStr; 3] = [c"Libfabric", c"AWS Libfabric", c"OFI"];

static BYTES: [AtomicU8; 16] = [const { AtomicU8::new(0) }; _];
pub const NAME: *const c_char = (&raw const BYTES).cast();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = choose;

extern "C" fn choose() {
    let asked = std::env::var_os("NCCL_NET").unwrap_or_default();
    let name = NAMES
        .iter()
        .find(|name| {
            name.to_bytes()
                .eq_ignore_ascii_case(asked.as_encoded_bytes())
        })
        .unwrap_or(&NAMES[0]);
    BYTES
        .iter()
        .zip(name.to_bytes())
        .for_each(|(slot, &byte)| slot.store(byte, Relaxed));
}
