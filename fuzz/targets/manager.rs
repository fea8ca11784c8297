//! See [`softrnic_fuzz::manager`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::manager(input));
