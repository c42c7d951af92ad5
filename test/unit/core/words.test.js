import assert from "node:assert/strict";
import test from "node:test";
import { visibleWidth } from "@earendil-works/pi-tui";
import {
  emptyLog,
  handover,
  INITIAL,
  instruction,
  internals,
  readRounds,
  statusLine,
} from "../../../index.ts";
import { call, reply, tick } from "../../harness/entries.js";
import { checked, started } from "../../harness/states.js";

const { roomFor, roundsTable, statusReport, summaryOf } = internals;
const SCREEN = { width: 78, height: 16 };
const upTo = (n) => Array.from({ length: n }, (_, i) => i + 1);
const history = (count, report) =>
  readRounds(upTo(count).flatMap((n) => [tick(n), ...call("edit", { path: `f${n}` }), reply(report(n))]));

test("a handover holds the goal, ten rounds, the user's words and the progress file, in that order", () => {
  const text = handover(
    "The $& goal",
    history(12, (n) => `Did ${n}.`),
    ["Use tabs"],
    "Next: the lexer",
  );
  assert.match(
    text,
    /The \$& goal[^]*Round 3 \(1 tool call; changed f3\): Did 3\.[^]*Round 12 [^]*- Use tabs[^]*the lexer$/,
  );
  assert.doesNotMatch(text, /Round 2 /);
});

test("a handover lists each round's score and fate, and older ideas that were taken back", () => {
  const rows = upTo(12).map((round) => ({
    round,
    score: round,
    fate: round % 2 ? "back" : "kept",
    report: `Idea ${round}`,
  }));
  const text = handover("G", history(12, String), [], "", rows);
  assert.match(
    text,
    /Round 1 \(score 1, taken back\): Idea 1\n[^]*Round 11 .*score 11, taken back.*\n.*score 12, kept/,
  );
  assert.doesNotMatch(text, /Round 2 /);
});

test("the handover and the check's tail are sized to the window", () => {
  const long = "word ".repeat(5000);
  const state = {
    ...INITIAL,
    goal: "G",
    options: { check: "c" },
    check: checked(false),
    output: long.slice(0, 4000),
  };
  const sizes = [8192, 16_384, 24_576, 128_000].map((window) => {
    const room = roomFor(state, window);
    const summary = handover(
      "G",
      history(12, () => long),
      Array(30).fill(long),
      long,
      [],
      room,
    );
    assert.ok(summary.length <= 24_001);
    const tokens = (summary.length + instruction(state, room).length) / 3;
    assert.ok(tokens < (window - 4096 - 1600) / 2, `${tokens} tokens in ${window}`);
    assert.match(summary, /Round 12 [^]*What the user said/);
    return tokens;
  });
  assert.deepEqual(
    sizes,
    sizes.toSorted((a, b) => a - b),
  );
});

test("the table shows the last rounds and marks a best, within 80 columns", () => {
  const row = { seconds: 3725, cost: 12.5, passed: true, score: -1234.56789012, fate: "back", files: 1200 };
  const rows = upTo(3000).map((round) => ({ ...row, round, best: round === 2991, report: "长".repeat(70) }));
  const lines = roundsTable(INITIAL, rows, summaryOf(emptyLog()), 78).split("\n");
  assert.match(lines[0], /^Round +Time +Cost +Check +Score +Fate +Files +Report/);
  assert.match(lines[1], /^2991 +1h2m5s +\$12\.50 +✓ +-1234\.568\* +taken back +1200 +长/);
  assert.deepEqual(
    lines.slice(1, -1).map((line) => Number.parseInt(line)),
    upTo(10).map((n) => 2990 + n),
  );
  assert.match(lines.at(-1), /new best; 2990 more/);
  assert.ok(lines.every((line) => visibleWidth(line) <= 80));
});

test("the table takes the width that it is given, and a pause is no end", () => {
  const row = { round: 1, seconds: 1, cost: 0, report: "word ".repeat(14), at: 5 };
  const state = { ...started(), phase: "off", stopped: "paused" };
  const log = { ...emptyLog(), state, rows: [row], totals: { ...emptyLog().totals, endedAt: 5 } };
  const [narrow, wide] = [78, 150].map((width) => statusReport(log, 9, undefined, { width, height: 99 }));
  assert.deepEqual([narrow.includes("…"), wide.includes("…"), /Ended/.test(narrow)], [true, false, false]);
});

test("the status gives a rate an hour only after an hour", () => {
  const log = { ...emptyLog(), state: { ...started(), startedAt: 1, productive: 4 } };
  assert.match(statusReport(log, 9000, "here", SCREEN), /^Productive +4 rounds$/m);
  assert.match(statusReport(log, 7_200_001, "here", SCREEN), /^Productive +4 rounds, 2\.0 an hour$/m);
});

test("an instruction without notes stays within 450 bytes and the goal, a million rounds in", () => {
  for (const options of [{}, { "until-done": true }, { "until-done": true, check: "c" }]) {
    assert.ok(Buffer.byteLength(instruction({ ...started(options), iteration: 1e6 })) <= 451);
  }
});

test("a round's number never exceeds the limit beside it", () => {
  assert.equal(statusLine({ ...started({ max: 2 }), iteration: 14 }, { count: 0 }, 0), "∞ loop #14");
});
