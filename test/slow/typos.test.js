import assert from "node:assert/strict";
import test from "node:test";
import { lintErrors, typeErrors } from "../harness/copies.js";

/** Code, and the same with a slip in the name of a task, a fact, an option, an ending, a cut or a hint. */
const TYPOS = [
  ['"recheck", "compactEarly"]', '"reCheck", "compactEarly"]'],
  ["state.asideIn !==", "state.asideAt !=="],
  ['options["keep-best"]);', 'options["keepbest"]);'],
  ['ending === "refused"', 'ending === "refuse"'],
  ['ending: "guard"', 'ending: "gaurd"'],
  ['stopped === "paused"', 'stopped === "pause"'],
  ['driver.cut("degenerate"', 'driver.cut("degenerated"'],
  ['cut === "overflowing"', 'cut === "overflow"'],
  ['hints.includes("rescue")', 'hints.includes("resuce")'],
  ['? "compacted" :', '? "compact" :'],
];

test("a mistyped name does not compile", () => {
  const { errors, places } = typeErrors(TYPOS);
  for (const [i, place] of places.entries()) assert.ok(errors.includes(place), TYPOS[i][0]);
});

test("a task cannot be left out of the order", () => {
  assert.match(typeErrors([['    "review",\n', ""]]).errors, /"review"' is not assignable/);
});

test("a field needs a lifetime, and a limit needs its row", () => {
  assert.match(typeErrors([['stuck: field(Count, "start")', "stuck: Count"]]).errors, /FieldRows/);
  assert.match(
    typeErrors([['stuck: field(Count, "start")', "stuck: field(Count)"]]).errors,
    /Expected at least 2/,
  );
  assert.match(
    typeErrors([['delay: {\n    group: "Running"', 'delay: {\n    group: "Limits"']]).errors,
    /'delay' is missing/,
  );
});

test("a folder cannot import one that is above it", () => {
  const edit = ['import { SUBJECT } from "../util/text.ts";', 'import { SUBJECT } from "../git/state.ts";'];
  assert.match(lintErrors([edit]), /no-restricted-imports/);
});

test("index.ts cannot use a field of a feature", () => {
  const edit = ["state.outcome?.tools === 0 ?", "state.toolless ?"];
  assert.match(typeErrors([edit], "tsconfig.lone.json").errors, /'toolless' does not exist/);
});
