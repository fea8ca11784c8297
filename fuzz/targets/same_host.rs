//! See [`softrnic_fuzz::same_host`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::same_host(input));
