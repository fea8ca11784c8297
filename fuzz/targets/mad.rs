//! See [`softrnic_fuzz::mad`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::mad(input));
