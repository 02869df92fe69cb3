#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ofi_fuzz::decode(bytes));
