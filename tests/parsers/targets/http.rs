#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| reachgate_gateway::parser_checks::http(input));
