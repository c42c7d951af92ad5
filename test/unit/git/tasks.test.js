import assert from "node:assert/strict";
import test from "node:test";
import fc from "fast-check";
import { judgedRound } from "../../../features/policy/judge.ts";
import { patched } from "../../../features/rounds/state.ts";
import { EPOCH, checked, measured, over, started, stepOf, table } from "../../harness/states.js";

const ready = (result, options) =>
  measured(started({ check: "c", "keep-best": true, "max-time": 10, ...options }), result);
const ended = (state, found) => ({ ...over(state, {}, found), tree: { start: "a", end: "b" } });
const round = (found) => ended(ready(checked(true, 5)), found);
const ranked = (score, found) => patched(measured(round({ files: 1 }), checked(true, score)), { found });
const seen = (state) => ({ ...state, seenIn: EPOCH });
const fault = (count) => ({ fault: { task: "commit", text: "", count, at: 1000 } });

table("the steps after a round", ([state, more]) => stepOf(state, more), [
  [[{ ...round(), tree: { start: "a" } }], "capture"],
  [[seen(round())], "countFiles"],
  [[round({ files: 1 })], "resume"],
  [[seen(round({ files: 1 }))], "check"],
  [[{ ...seen(round({ files: 1 })), checkIn: EPOCH }], "check"],
  [[{ ...seen(round({ files: 1 })), checkIn: EPOCH }, { epoch: EPOCH + 1 }], "afterCheck"],
  [[{ ...seen(round({ files: 1 })), remeasure: true }], "setAside"],
  [[round({ files: 1, aside: true })], "bringBack"],
  [[{ ...ranked(1), checkIn: EPOCH, checkIsOver: true }], "afterCheck"],
  [[ranked(1)], "commit"],
  [[ranked(1, { committed: true })], "takeBack"],
  [[ranked(9, { committed: true })], "judge"],
  [[round({ files: 1, committed: true }), { now: 10_000 }], "takeBack"],
  [[{ ...round({ files: 1, committed: true }), phase: "stopping", wish: "now" }], "judge"],
]);

table("only a stop goes past a guard that fails", ([state, more]) => stepOf(state, more), [
  [[ranked(9), fault(2)], "wait 10"],
  [[ranked(9), { ...fault(1), now: 6000 }], "commit"],
  [[ranked(9), { ...fault(3), headless: true }], "stop guard"],
  [[{ ...ranked(9), phase: "stopping" }, fault(1)], "giveUp"],
  [[{ ...ranked(9), phase: "stopping", wish: "pause" }, fault(1)], "stop paused"],
]);

test("a round that was not guarded is never met, a best or kept", () => {
  const state = measured(
    ended(ready(checked(false, 5), { "until-done": true }), { files: 1 }),
    checked(true, 9),
  );
  const [guarded, unguarded] = [false, true].map((flag) =>
    judgedRound(patched(state, { found: { unguarded: flag } }), 0),
  );
  assert.deepEqual([guarded.met, guarded.best.score, guarded.row.fate], [true, 9, "kept"]);
  assert.deepEqual([unguarded.met, unguarded.best.score, unguarded.row.fate], [false, 5, undefined]);
});

test("whatever the results, the last round kept is the best of all", () => {
  const rank = ({ passed, score }) => (passed ? 100 : 0) + score;
  const holds = ([first, ...rest]) => {
    let [state, kept] = [ready(first), first];
    for (const result of rest) {
      state = measured(ended(state, { files: 1 }), result);
      state = judgedRound(patched(state, { found: { takenBack: state.found.fate === "back" } }), 0);
      if (state.row.fate === "kept") kept = result;
    }
    assert.deepEqual([rank(kept), state.best.score], [Math.max(...[first, ...rest].map(rank)), kept.score]);
  };
  const results = fc.array(
    fc.tuple(fc.boolean(), fc.nat(9)).map((pair) => checked(...pair)),
    { minLength: 1, size: "medium" },
  );
  fc.assert(fc.property(results, holds), { seed: Number(process.env.SEED ?? 1), numRuns: 100 });
});
