// The fixtures are what the five runners printed for many passing tests and one that fails.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import test from "node:test";
import fc from "fast-check";
import { excerpt, OutputReader } from "../../../features/verify/output.ts";

const ASSERTIONS = {
  jest: /Expected: 90\n +Received: 95/,
  pytest: /assert 95 == 90/,
  go: /total = 95, want 90/,
  cargo: /left: 95/,
  node: /95 !== 90/,
};

for (const [runner, assertion] of Object.entries(ASSERTIONS)) {
  test(`the failure and the last line of ${runner} reach the model and the user`, () => {
    const output = readFileSync(
      new URL(`../../fixtures/outputs/${runner}.txt`, import.meta.url),
      "utf8",
    ).trim();
    const [forModel, forUser] = [excerpt(output, 4000), excerpt(output, 10, () => 1)];
    assert.ok(output.length > 4000 && forModel.length <= 4000 && forUser.split("\n").length <= 10);
    for (const text of [forModel, forUser, excerpt(forModel, 1000)]) {
      assert.match(text, /applies.?the.?discount/i);
      assert.match(text, assertion);
      assert.ok(text.endsWith(output.split("\n").at(-1)));
    }
  });
}

test("a long list of failing names does not crowd out the first assertion", () => {
  const names = Array.from({ length: 500 }, (_, i) => `test_${i} FAILED`).join("\n");
  assert.match(excerpt(`${names}\nE   assert 1 == 2\n${names}`, 4000), /assert 1 == 2/);
});

test("an excerpt stays within its room, and is never empty", () => {
  const line = fc.oneof(fc.constantFrom("FAIL", "ok", "x".repeat(9000)), fc.stringMatching(/^[a-z]+$/));
  const holds = (lines, room) => {
    const { length } = excerpt(lines.join("\n"), room);
    assert.ok(length > 0 && length <= room);
  };
  const lines = fc.array(line, { minLength: 1, size: "large" });
  fc.assert(fc.property(lines, fc.integer({ min: 400, max: 4000 }), holds), {
    seed: Number(process.env.SEED ?? 1),
    numRuns: 30,
  });
});

test("a failure stays whatever letters it holds, and a crash is one", () => {
  const filler = Array.from({ length: 500 }, (_, i) => `step ${i} of the build`).join("\n");
  for (const line of [
    "KeyError: 'PASSWORD'",
    "AssertionError: expected PASS",
    "E  assert reply == ok",
    "FAILED test_BYPASS",
    "Segmentation fault (core dumped)",
    "Traceback (most recent call last):",
    "Killed",
  ]) {
    assert.ok(excerpt(`${filler}\n${line}\n${filler}`, 1000).includes(line), line);
  }
});

test("a failure in a flood is kept whole, wherever it stands and however the output arrives", () => {
  const failure = "FAIL cart\n  the total is wrong\n  Expected: 90\n  Received: 95\n";
  const filler = (length) => "a line of the log\n".repeat(20_000).slice(-length);
  const read = (output, size) => {
    const reader = new OutputReader();
    for (let at = 0; at < output.length; at += size) reader.add(output.slice(at, at + size));
    return reader.end().output;
  };
  for (let before = 49_930; before <= 50_010; before += 4) {
    const output = `${filler(before)}${failure}${filler(200_000)}`;
    const kept = read(output, 1000);
    assert.ok(excerpt(kept, 4000).includes(failure), `after ${before} characters`);
    assert.ok(read(output, 65_536) === kept, "the size of the pieces does not count");
  }
});
