// Renders what the model is told, in the four usual jobs and after each mishap, into test/instructions.md.
// UPDATE=1 npm run test:unit writes that file anew. Read the difference as the model would.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import test from "node:test";
import { HINTS } from "../../../features/policy/hints.ts";
import { judgedRound, openedRound } from "../../../features/policy/judge.ts";
import { patched } from "../../../features/rounds/state.ts";
import { instruction, measured, outcome, started } from "../../harness/states.js";

const FILE = new URL("../../instructions.md", import.meta.url);

const red = (failure = "a") => ({
  passed: false,
  status: "exit 1",
  output: `FAIL adds: expected 5, got ${failure}`,
  failure,
});
const GREEN = { passed: true, status: "exit 0", output: "" };
const time = (score) => ({ ...GREEN, output: `time: ${score} ms`, score });

function job(goal, options, baseline) {
  const state = { ...started(options), goal };
  return baseline ? measured(state, baseline) : state;
}

/** Plays a round. `found` is what the tasks after it have found, and `state` what else they have stored. */
function round(before, { did, result, files = 1, found, state } = {}) {
  const tree = before.options["keep-best"] ? { start: "a", end: "b" } : null;
  const over = { ...openedRound(before), tree, outcome: outcome(did), found: { files, names: "sum.js" } };
  const checked = result ? measured(over, result) : over;
  return judgedRound(
    patched(checked, { ...state, found: { takenBack: checked.found.fate === "back", ...found } }),
    0,
  );
}
const times = (count, state, how) => (count ? times(count - 1, round(state, how), how) : state);
const retry = (state, hint) => ({ ...openedRound(state), hints: [hint] });

const KEEP = job("Improve the test coverage", { "max-cost": 5 });
const FIX = job("Fix the failing tests", { check: "npm test", "until-done": true, protect: "test" }, red());
const LIST = job("Do every item in TODO.md", { check: "npm test", "until-claimed": true }, GREEN);
const FIGURE = job(
  "Make the parser faster",
  { check: "./bench.sh", minimize: "time", noise: "2%", "keep-best": true, protect: "bench", patience: 10 },
  time(100),
);
const WEAK = job("Fix the failing tests", { check: "npm test", "until-done": true, unstick: true }, red());
const withOptions = (state, options) => ({ ...state, options: { ...state.options, ...options } });

const TALK = { did: { tools: 0 }, files: 0 };
const SAME = { result: red() };
const CLAIM = { claim: "done" };
const doubt = (text) => ({
  did: CLAIM,
  result: GREEN,
  found: { doubted: true },
  state: { doubts: [text], doubtCount: 1 },
});
const stuck = (count, state = WEAK) => times(count, state, SAME);

const CASES = {
  "A plain loop": job("Fix the typos", {}),
  "Keep working": KEEP,
  "Keep working: the last round": withOptions(KEEP, { max: 1 }),
  "Keep working: after a round with no call": round(KEEP, TALK),
  "Keep working: after three idle rounds": times(3, KEEP, { did: { repeated: true }, files: 0 }),
  "Keep working: after a claim, with a check": round(job("Tidy up", { check: "npm test" }, GREEN), {
    did: CLAIM,
    result: GREEN,
  }),
  "Keep working: the specification is gone": { ...withOptions(KEEP, { file: "GOAL.md" }), hints: ["noFile"] },
  "Mishap: the provider has failed": retry(KEEP, "error"),
  "Mishap: Esc or a crash": retry(KEEP, "interrupted"),
  "Mishap: a compaction": retry(KEEP, "compacted"),
  "Mishap: the context has overflowed again and again": round(KEEP, {
    did: { end: "cut", cut: "overflowing" },
  }),
  "Mishap: a call has hung": round(KEEP, { did: { end: "cut", cut: "hung" } }),
  "Mishap: calls in a circle": round(KEEP, { did: { end: "cut", cut: "repeating" } }),
  "Mishap: a reply was too long": round(KEEP, { did: { tooLong: true } }),
  "Mishap: every call has failed": round(KEEP, { did: { allFailed: true } }),
  "Fix until green": FIX,
  "Fix until green: with --allow": withOptions(FIX, { allow: "snapshots" }),
  "Fix until green: the same failure after an edit": round(FIX, SAME),
  "Fix until green: an earlier failure": round(round(FIX, { result: red("b") }), SAME),
  "Fix until green: no change, and a false claim": round(FIX, { ...SAME, did: CLAIM, files: 0 }),
  "Fix until green: the same edit again": round(FIX, {
    ...SAME,
    did: { sameEdits: true, edited: 1 },
    files: 0,
  }),
  "Fix until green: a protected path was put back": round(FIX, {
    ...SAME,
    files: 0,
    found: { putBack: "test/sum.js" },
  }),
  "Fix until green: the reviewer's verdict": round(FIX, {
    result: red("b"),
    found: { verdict: "FAIL" },
    state: { verdicts: ["FAIL: the sign is wrong."] },
  }),
  "Fix until green: a block": times(3, FIX, {
    ...TALK,
    ...SAME,
    did: { tools: 0, claim: "blocked", needs: "DATABASE_URL is not set" },
  }),
  "Fix until green: a challenge": round(
    withOptions(FIX, { protect: undefined }),
    doubt("The check passes only with the changes to test/sum.js. Without them it fails (exit 1)."),
  ),
  "Work through a list": LIST,
  "Work through a list: a challenge": round(LIST, doubt("TODO.md has an open box: [ ] Export to CSV")),
  "Work through a list: an unclear claim": round(LIST, { did: { claim: "unclear" }, result: GREEN }),
  "Work through a list: the reviewer gave no verdict": round(withOptions(LIST, { review: "judge" }), {
    did: CLAIM,
    result: GREEN,
    found: { verdict: "no verdict" },
  }),
  "Improve a figure": FIGURE,
  "Improve a figure: a round was kept": round(FIGURE, { result: time(80) }),
  "Improve a figure: a round was taken back": round(FIGURE, { result: time(99) }),
  "Improve a figure: some of it stays, also in HEAD": round(FIGURE, {
    result: time(120),
    found: { left: "data.bin", strayed: true },
    state: { strays: { "sum.js": "1" } },
  }),
  "Improve a figure: worse, without --keep-best": round(
    job("Make it faster", { check: "./bench.sh", minimize: "time" }, time(100)),
    { result: time(120) },
  ),
  "Keep a build green": job("Keep the tests green", { check: "npm test", watch: true }, red()),
  ...Object.fromEntries(
    [1, 2, 3, 4, 5, 6, 7].map((count) => [`--unstick: stuck round ${count}`, stuck(count)]),
  ),
  "--unstick: the rescue model": stuck(3, withOptions(WEAK, { "rescue-model": "strong" })),
  "--unstick: a reply without end": round(WEAK, {
    ...SAME,
    did: { end: "cut", cut: "degenerate" },
    files: 0,
  }),
  "--unstick: eight rounds with no change": times(8, WEAK, { ...SAME, files: 0 }),
};

const sent = Object.entries(CASES).map(([name, state]) => [name, openedRound(state)]);
const rendered = sent.map(([name, state]) => `## ${name}\n\n\`\`\`text\n${instruction(state)}\n\`\`\`\n`);
const page = [
  "# What the model is told\n\nThis page is made by `unit/policy/instructions.test.js`.\n",
  ...rendered,
].join("\n");

test("test/instructions.md has every instruction as it is sent", () => {
  if (process.env.UPDATE) writeFileSync(FILE, page);
  assert.equal(page, readFileSync(FILE, "utf8"));
});

test("every hint is on that page", () => {
  const shown = new Set(sent.flatMap(([, { hints }]) => hints));
  assert.deepEqual(
    Object.keys(HINTS).filter((hint) => !shown.has(hint)),
    [],
  );
});
