// The story that the demo plays and a test checks: a real bug, a real test runner, scripted models.
import { bash, pair, say, steps, tool } from "./model.js";

export const COMMAND =
  '/loop Fix the failing tests --check "sh check.sh" --minimize failing --until-done --keep-best --review judge --max-cost 5';

export const FILES = {
  "package.json": '{ "type": "module" }\n',
  "check.sh": `failures=$(node --test --test-reporter=tap | grep -E '^not ok|actual:')
echo "$failures"
echo "failing: $(echo "$failures" | grep -c '^not ok')"
test -z "$failures"
`,
  "names.js": `export function capitalise(name) {
  return name.toLowerCase().replace(/(^| )[a-z]/g, (start) => start.toUpperCase());
}
`,
  "names.test.js": `import assert from "node:assert/strict";
import test from "node:test";
import { capitalise } from "./names.js";

test("two words", () => assert.equal(capitalise("ada lovelace"), "Ada Lovelace"));
test("an apostrophe", () => assert.equal(capitalise("sinead o'connor"), "Sinead O'Connor"));
`,
};

const edit = (oldText, newText) => tool("edit", { path: "names.js", edits: [{ oldText, newText }] });

/** The worker claims success falsely, makes an edit that is taken back, then one that is kept. The reviewer is wrong once. */
export function story() {
  const worker = steps(
    bash("cat names.js"),
    say("The code looks right to me.\nLOOP_DONE"),
    edit("(^| )", "(^|-)"),
    say("A hyphen now starts a word."),
    edit("(^| )", "(^|[ '])"),
    say("An apostrophe now starts a word."),
  );
  const reviewer = steps(say("PASS"), say("FAIL: the failing name has an apostrophe, not a hyphen."));
  return pair(worker, reviewer);
}
