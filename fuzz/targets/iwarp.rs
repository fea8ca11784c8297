//! See [`softrnic_fuzz::iwarp`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::iwarp(input));
