import { judgedRound, openedRound } from "../../../features/policy/judge.ts";
import { outputHash, Repeats } from "../../../features/rounds/sameness.ts";
import { readRounds } from "../../../index.ts";
import assert from "node:assert/strict";
import test from "node:test";
import { call, reply, tick } from "../../harness/entries.js";
import { ranRound, started, table, emptyLog } from "../../harness/states.js";

const bash = (command, text) => call("bash", { command }, { text });
const progress = (content) => call("write", { path: "PROGRESS.md", content });
const round = (calls, text = "") => [...calls.flat(), reply(text)];
const others = (count) => Array.from({ length: count }, (_, i) => round([bash(`ls ${i}`)]));
const report = (n) =>
  `I ran the ${n} tests again and ${n} of them still fail, so I will look at the parser next.`;

/** The state after these rounds under --unstick. The last has changed `files` files. */
function play(rounds, files = 0) {
  const [log, entries] = [emptyLog(), []];
  let state = started({ unstick: true });
  for (const [i, own] of rounds.entries()) {
    entries.push(tick(i + 1), ...own);
    state = ranRound({ ...log, state: openedRound(state) }, readRounds(entries));
    state = judgedRound({ ...state, found: { files: i === rounds.length - 1 ? files : 0 } }, 0);
    log.totals.rows.push(state.row);
  }
  return state;
}

table("repeated rounds", ([rounds, files]) => play(rounds, files).stuck > 0, [
  [[[round([bash("a")]), ...others(19), round([bash("a")])]], true],
  [[[round([bash("a")]), ...others(20), round([bash("a")])]], false],
  [[[round([bash("a")]), round([bash("b")]), round([bash("b"), bash("a")])]], true],
  [[[round([bash("a")]), round([bash("a"), bash("c")])]], false],
  [[[round([bash("test", "3 failed in 1.2s")]), round([bash("test", "3 failed in 1.4s")])]], true],
  [[[round([bash("test", "3 failed")]), round([bash("test", "2 failed")])]], false],
  [[[round([bash("a"), progress("1")]), round([bash("a"), progress("2")])]], true],
  [[[round([bash("a")], report(1)), round([bash("b"), progress("2")], report(2))]], true],
  [[[round([bash("a")], report(1)), round([bash("echo x >> f")], report(2))], 1], false],
]);

const counted = (calls) => {
  const repeats = new Repeats();
  return calls.map((name) => repeats.add({ name, args: { path: "a" }, result: [] }));
};

test("a call is counted until a file changes", () => {
  assert.deepEqual(
    counted(["read", "read", "edit", "read"]).map(({ times }) => times),
    [1, 2, 1, 1],
  );
});

test("a cycle of up to ten calls is a circle, and a new call ends it", () => {
  const cycle = (length) => Array.from({ length: 100 }, (_, i) => `call ${i % length}`);
  const circling = (calls) => counted(calls).at(-1).circling;
  assert.deepEqual([cycle(1), cycle(10), cycle(11), [...cycle(2), "new"]].map(circling), [100, 91, 1, 1]);
});

table("outputs are the same", ([a, b]) => outputHash(a) === outputHash(b), [
  ...[
    ["Tue Dec 29 23:06:02 UTC 2026", "Tue Dec 29 23:07:11 UTC 2026"],
    ["2026-12-29T23:06:02.123Z down", "2026-12-30T00:00:01.9Z down"],
    ["at 1798585562123456789", "at 1798585563000000001"],
    ["failed in 0.12s", "failed in 1.5s"],
    ["pid 4242 exited", "pid 977 exited"],
    ["(node:123) Warning", "(node:4567) Warning"],
    ["thread 'a' (811) panicked", "thread 'a' (9) panicked"],
    ["t.sh: line 3: 812 Segmentation fault", "t.sh: line 3:  9001 Segmentation fault"],
    ["<A object at 0x7f3a2b1c>", "<A object at 0x55d0aa10>"],
    ["ECONNREFUSED 127.0.0.1:40123", "ECONNREFUSED 127.0.0.1:51877"],
    ["/tmp/pytest-of-u/pytest-3/test_a0/x", "/tmp/pytest-of-u/pytest-14/test_a0/x"],
    ["no /tmp/tmp.AbCdEf/out", "no /tmp/tmp.zzYxWv/out"],
    ["no /var/folders/a1/b2c/T/x-1a/out", "no /var/folders/a1/b2c/T/x-9z/out"],
    ["a\nb", "b\na"],
  ].map((pair) => [pair, true]),
  ...[
    ["converted file 3, 497 left", "converted file 4, 496 left"],
    ["expected 3, got 4", "expected 3, got 5"],
    ["a.js:10:15", "a.js:12:15"],
    ["/tmp/project/a.js", "/tmp/project/b.js"],
  ].map((pair) => [pair, false]),
]);

table("a percentage", ([a, b]) => outputHash(a) === outputHash(b), [
  [["Duration 231ms (transform 41%)", "Duration 198ms (transform 7.5%)"], true],
  [["Coverage 41%\nDuration 231ms", "Coverage 47%\nDuration 198ms"], false],
]);
