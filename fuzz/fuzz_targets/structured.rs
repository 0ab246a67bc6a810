#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cudapool_fuzz::structured(input));
