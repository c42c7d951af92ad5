import { readFileSync } from "node:fs";
import { testsIn } from "../../../features/verify/counts.ts";
import { table } from "../../harness/states.js";

const output = (runner) =>
  readFileSync(new URL(`../../fixtures/outputs/${runner}.txt`, import.meta.url), "utf8");

table("the tests that ran", testsIn, [
  [output("jest"), 61],
  [output("pytest"), 61],
  [output("node"), 121],
  [output("cargo"), 121],
  [output("pytest-subtests"), 3],
  ["3 passed, 6 subtests passed in 0.01s", 3],
  [output("jasmine"), 3],
  [output("nextest"), 4],
  ["     Summary [   0.023s] 4 tests run: 4 passed, 1 skipped", 4],
  [output("go"), undefined],
  [" ❯ a.test.js (2 tests | 1 failed)\n Test Files  1 failed (1)\n      Tests  1 failed | 1 passed (2)", 2],
  ["  3 passing (4ms)\n  1 failing", 4],
  ["Ran 5 tests in 0.1s\n\nOK (skipped=2)", 3],
  ["3 examples, 0 failures", 3],
  ...[
    "2 skipped in 0.01s",
    "Tests:       2 skipped, 2 total",
    "ℹ tests 2\nℹ pass 0\nℹ fail 0",
    "No specs found",
    "no tests ran in 0.00s",
    "No tests found, exiting with code 0",
  ].map((text) => [text, 0]),
  ...["0 failed", "ok", "test 3 failed", "12 files checked"].map((text) => [text, undefined]),
]);
