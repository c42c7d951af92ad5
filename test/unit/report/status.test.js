import assert from "node:assert/strict";
import test from "node:test";
import { visibleWidth } from "@earendil-works/pi-tui";
import { INITIAL } from "../../../features/policy/stored.ts";
import { roundTag } from "../../../features/report/live.ts";
import { statusReport } from "../../../features/report/status.ts";
import { roundsTable } from "../../../features/report/table.ts";
import { emptyLog, started } from "../../harness/states.js";

const SCREEN = { width: 78, height: 16 };
const upTo = (n) => Array.from({ length: n }, (_, i) => i + 1);
test("the table shows the last rounds and marks a best, within 80 columns", () => {
  const row = { seconds: 3725, cost: 12.5, passed: true, score: -1234.56789012, fate: "back", files: 1200 };
  const rows = upTo(3000).map((round) => ({ ...row, round, best: round === 2991, report: "长".repeat(70) }));
  const lines = roundsTable(INITIAL, rows, { width: 78, now: 0, most: 10 }).split("\n");
  assert.match(lines[0], /^Round +Time +Cost +Check +Score +Fate +Files$/);
  assert.match(
    `${lines[1]}\n${lines[2]}`,
    /^2991 +1h2m5s +\$12\.50 +✓ +-1234\.568\* +taken back +1200\n  长/,
  );
  assert.deepEqual(
    lines.slice(1, -1).flatMap((line) => Number.parseInt(line) || []),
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

test("a round's number never exceeds the limit beside it", () => {
  assert.equal(roundTag({ ...started({ max: 2 }), iteration: 14 }), "∞ loop #14");
});
