import assert from "node:assert/strict";
import test from "node:test";
import { handedOver } from "../../../features/policy/handover.ts";
import { afterCompaction, woken } from "../../../index.ts";
import { after, broke, over, started, stepOf, table } from "../../harness/states.js";

const plain = started();
const waits = (states) => states.map((state) => Number(/\d+/.exec(stepOf(state))?.[0] ?? 0));

test("the backoff doubles from 5 to 60 s, and a stated reset wins up to 15 minutes", () => {
  assert.deepEqual(
    waits([1, 2, 3, 4, 5, 5000].map((count) => broke(plain, { count }))),
    [5, 10, 20, 40, 60, 60],
  );
  assert.deepEqual(waits([1, 432, 86_400].map((retryAfter) => broke(plain, { retryAfter }))), [5, 432, 900]);
});

test("idle rounds of each kind are braked from the third, up to 240 s", () => {
  for (const idle of [{ tools: 0 }, { claim: "blocked" }, { repeated: true }]) {
    const states = after(plain, Array(11).fill(idle));
    assert.deepEqual(waits(states), [0, 0, 2, 4, 8, 16, 32, 64, 128, 240, 240]);
    assert.ok(states.at(-1).hints.includes("idle"));
  }
});

test("something new or the user ends the slowdown", () => {
  const braked = after(plain, Array(5).fill({ tools: 0 })).at(-1);
  assert.deepEqual(waits([braked, ...after(braked, [{}, { tools: 0 }])]), [8, 0, 0]);
  assert.equal(stepOf(woken(braked, 1500), { now: 1500 }), "send");
});

const overflow = (more, state = plain) => broke(state, { kind: "overflow", ...more });
const poisoned = (repeats, handovers, state) => broke(state, { kind: "poisoned", repeats, handovers });
table("an error's cure", ([state, more]) => stepOf(state, more), [
  [[overflow()], "compact"],
  [[overflow(), { uselessSummary: true }], "handOver"],
  [[overflow({}, started({ fresh: true }))], "handOver"],
  [[afterCompaction(overflow(), undefined, 1000)], "send"],
  [[afterCompaction(overflow(), "Nothing to compact", 1000)], "handOver"],
  [[afterCompaction(overflow(), "Summarization failed: 503 Unavailable", 1000)], "wait 5"],
  [[overflow({ compactions: 1, handovers: 1 })], "handOver"],
  [[handedOver(overflow({ handovers: 1 }))], "send"],
  [[overflow({ handovers: 2 })], "stop overflow"],
  [[poisoned(2, 0, plain)], "wait 5"],
  [[poisoned(1, 0, started({ fresh: true }))], "wait 5"],
  [[poisoned(2, 0, started({ fresh: true }))], "handOver"],
  [[poisoned(3, 1, started({ fresh: true }))], "wait 5"],
]);

const limited = started({ max: 1, "max-cost": 1, "max-time": 10 });
const [last] = after(limited, [{}]);
table("limits and stops", ([state, more]) => stepOf(state, more), [
  [[limited, { running: true, cost: 1 }], "work"],
  [[limited, { running: true, asking: true, cost: 1 }], "cut"],
  [[limited, { running: true, now: 10_000 }], "cut"],
  [[over(limited, { end: "interrupted" }), { cost: 1 }], "close"],
  [[over(limited), { cost: 1 }], "judge"],
  [[last], "stop rounds"],
  [[{ ...last, phase: "stopping" }], "stop asked"],
  [[{ ...plain, phase: "stopping", wish: "pause" }], "stop paused"],
  [[plain, { trouble: "full" }], "wait 5"],
  [[plain, { trouble: "full", headless: true }], "stop storage"],
]);
