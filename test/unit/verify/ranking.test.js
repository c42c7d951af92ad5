import assert from "node:assert/strict";
import test from "node:test";
import { judgedRound, openedRound } from "../../../features/policy/judge.ts";
import { turnedOn } from "../../../features/policy/turn-on.ts";
import { patched } from "../../../features/rounds/state.ts";
import {
  checked,
  instruction,
  measured,
  over,
  prepared,
  started,
  stepOf,
  table,
} from "../../harness/states.js";

const [RED, GREEN] = [checked(false), checked(true)];
const ready = (options, result = RED) => measured(started({ check: "c", ...options }), result);
const ended = (state, more) => over(state, more, { files: 1 });

/** The state after these results, the first being the one before round 1. A number is a passing score. */
function scoring(options, ...list) {
  const [first, ...rest] = list.map((each) => (typeof each === "number" ? checked(true, each) : each));
  return rest.reduce(
    (state, result) => judgedRound(measured(ended(state), result), 1000),
    ready(options, first),
  );
}

const last = ended(ready({ "until-done": true, review: "r", max: 1, "max-time": 10 }));
table(
  "the last round is checked and not reviewed, unless the ending skips slow work",
  ([state, more]) => stepOf(state, more),
  [
    [[last], "check"],
    [[{ ...last, phase: "stopping" }], "check"],
    [[measured(last, RED)], "judge"],
    [[judgedRound(measured(last, RED), 0)], "stop rounds"],
    [[judgedRound(measured(last, GREEN), 0)], "stop done"],
    [[last, { now: 10_000 }], "judge"],
    [[{ ...last, phase: "stopping", wish: "now" }], "judge"],
  ],
);

const rested = (ms) => judgedRound(measured(ended(ready({ delay: 60 })), RED, 1000, ms), 1000);
table("when the check runs with no round", ([state, more]) => stepOf(state, more), [
  [[started({ check: "c" })], "recheck"],
  [[rested(1000), { now: 61_000 }], "recheck"],
  [[rested(90_000), { now: 61_000 }], "begin"],
  [[ready({ watch: true }, GREEN)], "wait 60"],
  [[ready({ watch: true }, GREEN), { now: 61_000 }], "recheck"],
  [[prepared(ready({ watch: true }))], "send"],
]);

test("a re-check is no round's score", () => {
  const state = measured(scoring({}, 1, 2), checked(false, 9));
  assert.deepEqual([state.check.score, state.check.passed, state.best.score], [2, false, 2]);
});

test("a pass outranks a failure, and a regression is judged against the last score", () => {
  assert.deepEqual(scoring({}, checked(false, 99), 10, checked(false, 50)).best, { score: 10, round: 1 });
  assert.deepEqual(scoring({}, 90, RED, 40).hints, ["regression"]);
  assert.deepEqual(scoring({}, checked(false, 99), 10).hints, []);
});

test("--minimize shows the real value, and --noise hides small changes", () => {
  const text = instruction(openedRound(scoring({ minimize: "ms" }, 90, 60, 70)));
  assert.match(text, /Score: 70 \(ms, lower is better\)\. Best: 60, after round 1\.[^]*regression/);
  for (const noise of ["2%", "2"]) {
    const { best, hints } = scoring({ noise }, 100, 101, 99.5);
    assert.deepEqual([best.score, hints, scoring({ noise }, 100, 103).best.score], [100, [], 103]);
  }
});

test("a new goal keeps the best, and another check drops it", () => {
  const state = scoring({}, 1, 2);
  assert.deepEqual(
    [turnedOn(state, "Other", state.options, 0).best?.score, turnedOn(state, "G", { check: "d" }, 0).best],
    [2, null],
  );
});

test("a better score ends the slowdown and renews the patience", () => {
  const idle = { ...ready({ patience: 3 }, checked(false, 1)), idle: 5, flat: 2 };
  const [better, same] = [2, 1].map((score) =>
    judgedRound(measured(ended(idle, { tools: 0 }), checked(false, score)), 0),
  );
  assert.deepEqual([better.idle, better.flat, stepOf(same)], [0, 0, "stop plateau"]);
});

const claim = (more, result, found) =>
  patched(
    measured(ended(ready({ "until-claimed": true, review: "r" }), { claim: "done", ...more }), result),
    { found },
  );
table(
  "a claim needs the check, no doubt and the reviewer",
  (state) => (stepOf(state) === "judge" ? judgedRound(state, 0).met : stepOf(state)),
  [
    [claim({}, GREEN, {}), "doubts"],
    [claim({}, GREEN, { doubted: false }), "review"],
    [claim({}, GREEN, { doubted: true }), false],
    [claim({}, GREEN, { doubted: false, verdict: "PASS" }), true],
    [claim({}, GREEN, { doubted: false, verdict: "FAIL: no" }), false],
    [claim({}, RED, { verdict: "PASS" }), false],
    [claim({ claim: "unclear" }, GREEN, {}), false],
  ],
);

test("LOOP_DONE in an endless run asks for a backlog", () => {
  assert.deepEqual(judgedRound(over(started({ fresh: true }), { claim: "done" }), 0).hints, ["backlog"]);
});
