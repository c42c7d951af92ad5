import assert from "node:assert/strict";
import test from "node:test";
import { SOURCE, typeErrors } from "../../harness/copies.js";

/** Code, and the same with a slip in the name of a task, an ending, a cut or a note. */
const TYPOS = [
  ['done.at(-1) === "check"', 'done.at(-1) === "chek"'],
  ['done.lastIndexOf("recheck")', 'done.lastIndexOf("reCheck")'],
  ["  recheck: {", "  refresh: {"],
  ['ending === "refused"', 'ending === "refuse"'],
  ['ending: "guard"', 'ending: "gaurd"'],
  ['stopped === "paused"', 'stopped === "pause"'],
  ['driver.cut("degenerate"', 'driver.cut("degenerated"'],
  ['cut === "overflowing"', 'cut === "overflow"'],
  ['notes.includes("rescue")', 'notes.includes("resuce")'],
  ['noted(state, "compacted")', 'noted(state, "compact")'],
];

test("a mistyped name does not compile", () => {
  const errors = typeErrors(TYPOS.reduce((source, [right, wrong]) => source.replace(right, wrong), SOURCE));
  for (const [right] of TYPOS) {
    const line = SOURCE.slice(0, SOURCE.indexOf(right)).split("\n").length;
    assert.ok(errors.includes(`index.ts(${line},`), right);
  }
});

test("a task cannot be left out of the order", () => {
  assert.match(
    typeErrors(SOURCE.replace('"boxes", "review",', '"boxes",').replace('    "review",\n', "")),
    /'review' does not exist/,
  );
});
