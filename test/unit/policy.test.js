// The released export `decide`. The tests of `next` are in next.test.js.
import assert from "node:assert/strict";
import test from "node:test";
import { decide, INITIAL, instruction, opened, turnedOn } from "../../index.ts";
import { factsOf } from "../harness/facts.js";

const start = (options = {}) => opened(turnedOn(INITIAL, "G", options, 0));
const upTo = (n) => Array.from({ length: n }, (_, i) => i + 1);

/** Plays rounds, each given as [facts, round], and returns the decisions. */
function play(options, rounds) {
  let state = start(options);
  return rounds.map(([more, round]) => {
    const decision = decide(state, factsOf(state, more, round));
    state = opened(decision.state);
    return { ...decision.plan, notes: state.notes, state };
  });
}

function failed(more) {
  const failure = { kind: "transient", text: "", count: 1, repeats: 1, retryAfter: 0, ...more };
  return [{ failure }, { finished: false, answered: false, broken: "error" }];
}
const waits = (decisions) => decisions.map(({ wait }) => wait);
const scored = (score) => ({ check: { passed: false, status: "exit 1", output: "", score } });

test("the backoff doubles from 5 to 60 s, in the same round", () => {
  const decisions = play(
    {},
    [1, 2, 3, 4, 5, 6, 5000].map((count) => failed({ count })),
  );
  assert.deepEqual(waits(decisions), [5, 10, 20, 40, 60, 60, 60]);
  assert.equal(decisions.at(-1).state.iteration, 1);
});

test("a longer Retry-After wins, up to 15 minutes", () => {
  assert.deepEqual(
    waits(
      play(
        {},
        [1, 8, 86_400].map((retryAfter) => failed({ retryAfter })),
      ),
    ),
    [5, 8, 900],
  );
});

test("restarts double from 1 to 30 s, and a restore waits 1.5 s", () => {
  const aborts = upTo(7).map((n) => [{ trigger: "abort", restarts: n - 1 }, { finished: false }]);
  assert.deepEqual(waits(play({}, [...aborts, [{ trigger: "restore" }]])), [1, 2, 4, 8, 16, 30, 30, 1.5]);
});

test("the brake doubles from 2 to 240 s; an error leaves it and a tool call resets it", () => {
  const talk = [{}, { calls: [] }];
  const decisions = play({}, [...Array(9).fill(talk), failed(), talk, [], talk]);
  assert.deepEqual(waits(decisions), [0, 0, 2, 4, 8, 16, 32, 64, 128, 5, 240, 0, 0]);
});

test("the ladder rotates five strategies around its third and fifth rungs", () => {
  const decisions = play({ unstick: true }, Array(8).fill([{ cut: "repeating" }]));
  assert.deepEqual(waits(decisions), [2, 4, 0, 16, 0, 60, 60, 60]);
  assert.deepEqual(
    decisions.map(({ notes }) => notes.at(-1)),
    ["rethink", "switch", "forceCall", "writeDown", "handedOver", "fixOne", "reviewDiff", "rethink"],
  );
  assert.deepEqual(
    decisions.map(({ handover }) => Number(Boolean(handover))),
    [0, 0, 0, 0, 1, 0, 0, 0],
  );
  assert.equal(decisions[0].state.penaltyUntil, 4);
});

test("three rounds without a tool call are stuck, unless one sets a best score", () => {
  const rounds = [1, 1, 1, 2, 2].map((score) => [scored(score), { calls: [] }]);
  assert.deepEqual(
    play({ unstick: true, check: "c" }, rounds).map(({ state }) => state.stuck),
    [0, 0, 1, 0, 1],
  );
});

test("a request rejected under penalties is retried without them", () => {
  const decisions = play({ unstick: true }, [[{ cut: "repeating" }], failed({ kind: "poisoned" })]);
  assert.equal(decisions[1].state.penaltyUntil, 0);
});

test("a poisoned history gets one handover, when the error repeats", () => {
  const again = (repeats, handovers) => {
    const [facts, round] = failed({ kind: "poisoned", repeats });
    return [facts, { ...round, handovers }];
  };
  const tries = [again(1, 0), again(2, 0), again(3, 1)];
  assert.deepEqual(
    play({ unstick: true }, tries).map(({ handover }) => handover),
    [undefined, true, undefined],
  );
  assert.ok(play({}, tries).every(({ handover }) => !handover));
});

test("eight rounds with nothing to show ask for something tangible", () => {
  const decisions = play({ unstick: true, check: "c" }, [...Array(8).fill([]), [scored(1)]]);
  assert.deepEqual(
    decisions.map(({ notes }) => notes.join()),
    [...Array(7).fill(""), "barren", ""],
  );
});

test("LOOP_DONE in an endless run asks for a backlog", () => {
  const [{ state, stop }] = play({ unstick: true }, [[{ claim: "done" }]]);
  assert.equal(stop, undefined);
  assert.match(instruction(state), /backlog/);
});

test("a reviewer's PASS does not overrule a red check", () => {
  const [{ stop, notes }] = play({ check: "c", review: "r", "until-done": true }, [
    [{ ...scored(), claim: "done", verdict: "PASS" }],
  ]);
  assert.deepEqual([stop, notes], [undefined, ["rejected"]]);
});

test("an instruction without notes stays within 450 bytes and the goal, a million rounds in", () => {
  for (const options of [{}, { "until-done": true }, { "until-done": true, check: "c" }]) {
    assert.ok(Buffer.byteLength(instruction({ ...start(options), iteration: 1e6 })) <= 451);
  }
});
