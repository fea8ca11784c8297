//! See [`softrnic_fuzz::settings`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::settings(input));
