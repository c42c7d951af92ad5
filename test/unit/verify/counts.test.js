import { readFileSync } from "node:fs";
import { printsCount, TestCounter } from "../../../features/verify/counts.ts";
import { table } from "../../harness/states.js";

const testsIn = (text) => new TestCounter().add(text).total;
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

table("a failing run counts the same tests as a passing one", testsIn, [
  ["ok 1 - one\nok 2 - two\nnot ok 1 - late.test.js\n# pass 2\n# fail 1", 2],
  [
    "✔ one (1ms)\n✖ /My Project/hook.test.js (0.07ms)\nℹ pass 1\nℹ fail 1\n✖ /My Project/hook.test.js (0.07ms)",
    1,
  ],
  ["ok 1 - exits.test.js\n# pass 1\n# fail 0", 0],
  ["ok 1 - reads a.js\n# pass 1\n# fail 0", 1],
  [
    '    ✔ a\n    1) "after all" hook for "a"\n\n  1 passing\n  1 failing\n\n  1) "after all" hook for "a":',
    1,
  ],
  ["1 failed, 2 passed in 0.1s\n1 failed, 2 deselected in 0.1s", 3],
  ["1 failed, 2 passed in 0.1s\n1 failed, 2 passed in 0.1s\n3 passed in 0.1s", 3],
  ["# pass 2\n# fail 1\n# pass 2\n# fail 1", 3],
  ["Ran 3 tests in 0s\nFAILED (failures=1)\nRan 3 tests in 0s\nFAILED (failures=1)", 3],
  ["3 passed in 0.1s\n3 passed in 0.1s", 6],
  ["1 failed, 2 passed in 0.1s\nTests: 7 passed", 10],
]);

table("a check that has to print a count", printsCount, [
  ...["pytest -q", "npm test\njest 2>&1", "node --test"].map((text) => [text, true]),
  ...["pytest >log || cat log", "jest | grep FAIL", "./gradlew test", "pytest -qq"].map((text) => [
    text,
    false,
  ]),
]);
