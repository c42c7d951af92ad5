import assert from "node:assert/strict";
import test from "node:test";
import { FEATURES } from "../../../features/index.ts";
import { foldAll } from "../../../index.ts";
import { reply } from "../../harness/entries.js";

const record = (data) => ({ type: "custom", customType: "pi-loop-state", data, timestamp: "2030-01-01" });

test("the cost counts from the latest start, and only while the loop is on", () => {
  const entries = [
    record({ phase: "running", goal: "G", startedAt: 1 }),
    reply("First loop"),
    record({ phase: "running", startedAt: 2 }),
    reply("Second loop"),
    record({ phase: "off" }),
    reply("An answer"),
  ];
  assert.equal(foldAll(entries, FEATURES).totals.cost, 0.1);
});
