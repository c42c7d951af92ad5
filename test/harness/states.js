// States and facts for the tests of the policy.
import assert from "node:assert/strict";
import test from "node:test";
import { FEATURES } from "../../features/index.ts";
import { limitCuts } from "../../features/limits/limits.ts";
import { judgedRound, openedRound } from "../../features/policy/judge.ts";
import { INITIAL } from "../../features/policy/stored.ts";
import { turnedOn } from "../../features/policy/turn-on.ts";
import { patched } from "../../features/rounds/state.ts";
import { afterCheck } from "../../features/verify/ranking.ts";
import {
  afterRun,
  emptyLog as plainEmptyLog,
  instruction as plainInstruction,
  next as plainNext,
} from "../../index.ts";

export function table(name, read, rows) {
  test(name, () => {
    for (const [input, expected] of rows) assert.equal(read(input), expected, JSON.stringify(input));
  });
}

export const started = (options = {}) => ({
  ...turnedOn(INITIAL, "G", options, 0),
  gathered: true,
  following: true,
  stamped: true,
  betweenCalls: true,
  ignoredAtStart: "",
});
export const EPOCH = 7;
export const facts = ({ cost = 0, ...more } = {}) => ({
  now: 1000,
  totals: { cost },
  since: 0,
  epoch: EPOCH,
  notBefore: 0,
  ...more,
});
/** All that goes before an instruction has been done. */
export const prepared = (state) => ({
  ...state,
  lookedIn: EPOCH,
  seenIn: EPOCH,
  gathered: true,
  following: true,
  stamped: true,
  betweenCalls: true,
  ignoredAtStart: "",
  changes: {},
  begunIn: EPOCH,
});

// The plain loop's functions, as the package calls them.
export const next = (state, given) => plainNext(state, { cuts: limitCuts(state, given), ...given }, FEATURES);
export const instruction = (state, window) => plainInstruction(state, FEATURES, window);
export const emptyLog = () => plainEmptyLog(FEATURES);
export function ranRound(log, rounds, seen) {
  const known = { log, rounds: (count) => rounds.slice(-count), now: 0, nearlyFull: () => false };
  return afterRun({ ...known, ...seen }, FEATURES);
}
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
export const over = (state, more, found = {}) => ({ ...openedRound(state), outcome: outcome(more), found });
export const broke = (state, more) => ({
  ...over(state, { end: "broke", tools: 0 }),
  failure: failure(more),
  restAt: 1000,
});
export const measured = (state, result, at = 1000, ms = 0) =>
  patched(state, afterCheck(state, result, at, ms));

/** The states after some rounds, each given as its outcome. */
export function after(state, outcomes) {
  return outcomes.map((more) => (state = judgedRound(over(state, more), 1000)));
}

/** What `next` says, in a word or two. */
export function stepOf(state, more) {
  const step = next(state, facts(more));
  if (step.do === "wait") return `wait ${(step.until - facts(more).now) / 1000}`;
  // A look at the files comes before many steps, and matters only where a round has snapshots.
  if (["look", "resume"].includes(step.name) && !state.tree) return stepOf({ ...state, seenIn: EPOCH }, more);
  if (step.name === "listChanges") return stepOf({ ...state, changes: {} }, more);
  return step.name ?? (step.ending ? `stop ${step.ending}` : step.do);
}
