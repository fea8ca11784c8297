//! See [`softrnic_fuzz::roce`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::roce(input));
