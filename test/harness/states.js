// States and facts for the tests of the policy.
import assert from "node:assert/strict";
import test from "node:test";
import { INITIAL, internals, opened, turnedOn } from "../../index.ts";

const { afterCheck, judged, next, patched } = internals;

export function table(name, read, rows) {
  test(name, () => {
    for (const [input, expected] of rows) assert.equal(read(input), expected, JSON.stringify(input));
  });
}

export const started = (options = {}) => turnedOn(INITIAL, "G", options, 0);
export const facts = (more) => ({ now: 1000, cost: 0, since: 0, notBefore: 0, done: [], ...more });
export const checked = (passed, score) => ({
  passed,
  status: passed ? "exit 0" : "exit 1",
  output: "",
  score,
});

export function outcome(more) {
  const flags = { allFailed: false, repeated: false, compacted: false };
  return {
    end: "finished",
    seconds: 1,
    cost: 0,
    tools: 1,
    edited: 0,
    report: "Did it.",
    work: "",
    ...flags,
    ...more,
  };
}

export function failure(more) {
  const tries = { cured: false, compactions: 0, handovers: 0, stalls: 0 };
  return { kind: "transient", text: "", count: 1, repeats: 1, since: 0, retryAfter: 0, ...tries, ...more };
}

/** A round has just ended. */
export const over = (state, more, found = {}) => ({ ...opened(state), outcome: outcome(more), found });
export const broke = (state, more) => ({
  ...over(state, { end: "broke", tools: 0 }),
  failure: failure(more),
  restAt: 1000,
});
export const measured = (state, result, at = 1000, ms = 0) =>
  patched(state, afterCheck(state, result, at, ms));

/** The states after some rounds, each given as its outcome. */
export function after(state, outcomes) {
  return outcomes.map((more) => (state = judged(over(state, more), 1000)));
}

/** What `next` says, in a word or two. */
export function stepOf(state, more) {
  const step = next(state, facts(more));
  if (step.do === "wait") return `wait ${(step.until - facts(more).now) / 1000}`;
  return step.task ?? (step.ending ? `stop ${step.ending}` : step.do);
}
