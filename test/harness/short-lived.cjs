// Node optimises its WebAssembly HTTP parser after the first request. A Pi that lives for seconds
// gains nothing by that, and it costs a sixth of the processor time of a test.
require("node:v8").setFlagsFromString("--no-wasm-tier-up --no-wasm-dynamic-tiering");
