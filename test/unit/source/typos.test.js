import assert from "node:assert/strict";
import test from "node:test";
import { typeErrors } from "../../harness/copies.js";

/** Code, and the same with a slip in the name of a task, a fact, an option, an ending, a cut or a note. */
const TYPOS = [
  ['["look", "recheck"]', '["look", "reCheck"]'],
  ["state.asideIn !==", "state.asideAt !=="],
  ['options["keep-best"]);', 'options["keepbest"]);'],
  ['ending === "refused"', 'ending === "refuse"'],
  ['ending: "guard"', 'ending: "gaurd"'],
  ['stopped === "paused"', 'stopped === "pause"'],
  ['driver.cut("degenerate"', 'driver.cut("degenerated"'],
  ['cut === "overflowing"', 'cut === "overflow"'],
  ['notes.includes("rescue")', 'notes.includes("resuce")'],
  ['? "compacted" :', '? "compact" :'],
];

test("a mistyped name does not compile", () => {
  const { errors, places } = typeErrors(TYPOS);
  for (const [i, place] of places.entries()) assert.ok(errors.includes(place), TYPOS[i][0]);
});

test("a task cannot be left out of the order", () => {
  assert.match(typeErrors([['    "review",\n', ""]]).errors, /"review"' is not assignable/);
});

test("index.ts cannot use a field of a feature", () => {
  const edit = ["state.outcome?.tools === 0 ?", "state.toolless ?"];
  assert.match(typeErrors([edit], "tsconfig.lone.json").errors, /'toolless' does not exist/);
});
