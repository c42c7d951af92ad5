// The story that the demo plays and a test checks: a real bug, a real test runner, scripted models.
import { bash, say, steps, tool } from "./model.js";

export const COMMAND =
  '/loop Fix the failing tests --check "node --test" --until-done --keep-best --review judge --max-cost 5';

export const FILES = {
  "package.json": '{ "type": "module" }\n',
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

/** The worker claims success falsely, edits wrongly, then rightly. The reviewer is wrong once. */
export function story() {
  const worker = steps(
    bash("cat names.js"),
    say("The code looks right to me.\nLOOP_DONE"),
    edit("(^| )", "(^| |-)"),
    say("Hyphens now start a word too."),
    edit("(^| |-)", "(^|[ '-])"),
    say("An apostrophe now starts a word."),
  );
  const reviewer = steps(say("PASS"), say("FAIL: the failing name has an apostrophe, not a hyphen."));
  return (request) => (request.model === "judge" ? reviewer(request) : worker(request));
}
