import assert from "node:assert/strict";
import test from "node:test";
import { judgedRound, openedRound } from "../../../features/policy/judge.ts";
import { after, broke, checked, measured, over, prepared, started, stepOf } from "../../harness/states.js";

const unsticking = started({ unstick: true });

test("the ladder rotates five strategies around its third and fifth rungs", () => {
  const states = after(unsticking, Array(8).fill({ cut: "repeating" }));
  assert.deepEqual(
    states.map((state) => `${state.hints.at(-1)}: ${stepOf(prepared(state))}`),
    [
      "rethink: wait 2",
      "switch: wait 4",
      "forceCall: send",
      "writeDown: wait 16",
      "handedOver: handOver",
      "fixOne: wait 60",
      "reviewDiff: wait 60",
      "rethink: wait 60",
    ],
  );
  assert.equal(states[0].penaltyUntil, 4);
});

test("three rounds without a tool call are stuck, unless one sets a best score", () => {
  let state = measured(started({ unstick: true, check: "c" }), checked(false, 1));
  const stuck = [1, 1, 1, 2, 2].map((score) => {
    state = judgedRound(measured(over(state, { tools: 0 }), checked(false, score)), 0);
    return state.stuck;
  });
  assert.deepEqual(stuck, [0, 0, 1, 0, 1]);
});

test("a request rejected under penalties is retried without them", () => {
  const [penalised] = after(unsticking, [{ cut: "repeating" }]);
  assert.equal(openedRound(broke(penalised, { kind: "poisoned" })).penaltyUntil, 0);
});

test("eight rounds with nothing to show ask for something tangible", () => {
  const states = after(unsticking, [...Array(8).fill({}), { edited: 1 }]);
  assert.deepEqual(
    states.map(({ hints }) => hints.join()),
    [...Array(7).fill(""), "barren", ""],
  );
});
