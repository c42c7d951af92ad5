import { figureAt, findFigure, scoreOf } from "../../../features/verify/figures.ts";
import replies from "../../fixtures/replies.json" with { type: "json" };
import assert from "node:assert/strict";
import test from "node:test";
import figures from "../../fixtures/figures.json" with { type: "json" };
import { table } from "../../harness/states.js";

function read(text, name, unit = null) {
  const scoreLine = findFigure(text, name);
  return scoreLine ? scoreOf(scoreLine, unit) : {};
}

test("lines as tools print them", () => {
  for (const { text, name, score, between: [low, high] = [] } of figures.lines) {
    const { score: found = null } = read(text, name);
    assert.ok(low ? found >= low && found <= high : found === score, `${text}: ${found}`);
  }
});

table("more lines", ([name, text]) => read(text, name).score, [
  [["passed", "=== 3 failed, 9 passed in 0.52s ==="], 9],
  [["failed", "Tests:       3 failed, 9 passed, 12 total"], 3],
  [["failing", "  9 passing (12ms)\n  2 failing"], 2],
  [["errors", "Found 0 warnings and 6 errors."], 6],
  [["failed", "3 tests failed"], 3],
  [["loss", "epoch 3 | loss=0.25 | acc=0.9"], 0.25],
  [["Requests/sec", "Requests/sec:  12,345.67"], 12_345.67],
  [["time", "time: 5\nThe time limit is 60\nsetup time 9"], 5],
  [["elapsed", "elapsed 1:02.50"], 62.5],
  [["fail", "pass 7 fail 2"], undefined],
  [["mean", '[{"mean": 1}, {"mean": 2}]'], undefined],
  [["time", "time: 0,987"], undefined],
  [["time", "time: 1h2m3.000000001s"], 3723.000000001],
  [["time", "time: 1s500ms"], 1.5],
  [["time", "time: 1d 2h"], 93_600],
  [["time", "time: 0m0.000s"], 0],
  ...["0m1,250s", "1m2.3.4s", "0:01,25", "0h2m3,5s", "0x1F"].map((text) => [
    ["time", `time: ${text}`],
    undefined,
  ]),
  [["retries", "Done after 1 retry"], 1],
  [["failures", "3 examples, 1 failure"], 1],
  [["matches", "1 close match"], 1],
  [["errors", "Found 2 errors.\nerror: exit 7\na.js:4:1 error"], 2],
]);

test("a series is in the unit of its first reading", () => {
  const more = [
    { name: "n", texts: ["n: 1.2k ops/s", "n: 980 ops/s", "n: 2M ops/s"], scores: [1.2, 0.98, 2000] },
    { name: "n", texts: ["n: 1 MiB/s", "n: 512 KiB/s", "n: 512 KiB"], scores: [1, 0.5, null] },
    { name: "n", texts: ["n: 5 tests", "n: 1 test", "n: 50%", "n: 0"], scores: [5, 1, 50, 0] },
  ];
  for (const { name, texts, scores } of [...figures.series, ...more]) {
    const { unit } = read(texts[0], name);
    assert.deepEqual(
      texts.map((text) => read(text, name, unit).score ?? null),
      scores,
    );
  }
});

test("a line that leaves doubt is quoted, and so is a unit that cannot be converted", () => {
  assert.match(read("TOTAL  120  30  75%", "TOTAL").warning, /^"TOTAL 120 30 75%" is ignored/);
  assert.match(read("speed: 80 MB/s", "speed", "ms").warning, /80 MB\/s.*was in ms/);
});

const scoreIn = (output, name) => figureAt(findFigure(output, name)?.text ?? "")?.value;

table("scores", (output) => scoreIn(output), [
  ["SCORE: 87", 87],
  ["\ufeffscore:87.5\r\n", 87.5],
  ["\x1b[1mScore:\x1b[0m \x1b[31m-3\x1b[0m", -3],
  ["SCORE: -   12", -12],
  ["SCORE: -0", 0],
  ["SCORE: −.5", -0.5],
  ["SCORE: 1e3", 1000],
  ["SCORE: 87% of lines", 87],
  ["SCORE: 1\nSCORE: 2\nHIGH SCORE: 3", 2],
  ...[
    "SCORE: 87,5",
    "SCORE: 87.25,5",
    "SCORE: 12 345",
    "SCORE: 1.2.3",
    "SCORE: 1\nSCORE:",
    "SCORE: 1e999",
    "no score",
  ].map((output) => [output, undefined]),
]);

table("named scores", ([name, output]) => scoreIn(output, name), [
  ...replies.scores.map(({ line, name, score }) => [[name, line], score ?? undefined]),
  [["time (ms)", "time (ms) = 3\r\ntime (ms) = 4\r\nSCORE: 9"], 4],
  [["a.b", "axb: 1"], undefined],
]);
