import assert from "node:assert/strict";
import test from "node:test";
import { instruction, started } from "../../harness/states.js";

test("an instruction without hints stays within 560 bytes and the goal, a million rounds in", () => {
  for (const options of [{}, { "until-done": true }, { "until-done": true, check: "c" }]) {
    assert.ok(Buffer.byteLength(instruction({ ...started(options), iteration: 1e6 })) < 560);
  }
});
