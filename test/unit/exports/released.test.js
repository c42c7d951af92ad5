// Every named export that a release has offered is still there. Those that only wrap the inside are tried here.
import assert from "node:assert/strict";
import test from "node:test";
import * as loop from "../../../index.ts";

const RELEASED = `changes complete decide default echoOptions emptyLog errorKind feedStream findScore fold handover INITIAL
  instruction internals isDegenerate isNearCopy mergeOptions NEW_STREAM opened parseCommand readClaim readRetryAfter
  readRounds readScore readVerdict Refusal repeatCounter repeatsItself shapeContext sparkline statusLine turnedOn`;

const call = (command) => ({ name: "bash", args: { command }, result: [], failed: false });

test("the exports are those that were released, and no more", () => {
  assert.deepEqual(new Set(Object.keys(loop)), new Set(RELEASED.split(/\s+/)));
});

test("decide books a round and plans what follows", () => {
  const state = loop.opened(loop.turnedOn(loop.INITIAL, "G", { check: "c", "until-done": true }, 0));
  const round = { number: 1, calls: [call("ls")], reply: "", answered: true, finished: true, errors: [] };
  const plan = (more) =>
    loop.decide(state, { trigger: "silence", now: 0, cost: 0, restarts: 0, earlier: [], round, ...more })
      .plan;
  const unfinished = { ...round, finished: false };
  assert.deepEqual(plan({ check: { passed: true, status: "exit 0", output: "" } }), {
    stop: "done",
    wait: 0,
  });
  assert.equal(
    plan({ round: unfinished, failure: { kind: "transient", count: 3, repeats: 1, retryAfter: 0 } }).wait,
    20,
  );
  assert.equal(plan({ round: unfinished, trigger: "abort", restarts: 2 }).wait, 4);
});

test("repeatCounter counts a call until a file changes", () => {
  const commands = ["ls", "ls", "touch a", "ls"];
  assert.deepEqual(commands.map(call).map(loop.repeatCounter()), [1, 2, 1, 1]);
});

test("findScore and readScore give a line's figure", () => {
  assert.deepEqual([loop.findScore("time: 12 ms\nok", "time"), loop.readScore("12 ms")], ["12 ms", 12]);
});
