//! See [`softrnic_fuzz::responder`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| softrnic_fuzz::responder(input));
