// The two jobs of the benchmark, on one project of six source files. Each says what the scripted model does in a turn.
import { tool } from "../../test/harness/model.js";

export const PARTS = [1, 2, 3, 4, 5, 6];
export const TEST_FILE = "test/parts.test.js";
export const sourceOf = (part) => `src/part${part}.js`;

/** About 2,500 tokens, so that reading a file costs what it does in a real project. */
const filler = (part) =>
  Array.from(
    { length: 170 },
    (_, i) => `export const helper${i} = (value) => value * ${part} + ${i} - value / 2;\n`,
  ).join("");

const BUG = "export const works = false;";
const FIX = "export const works = true;";
const costLine = (ms) => `export const ms = ${ms};`;
const MS_AT_START = 30;

const testOf = (part) =>
  `test("part ${part}", async () => assert.ok((await import("../${sourceOf(part)}")).works));\n`;
export const testsOf = (parts) =>
  `import assert from "node:assert";\nimport test from "node:test";\n${parts.map(testOf).join("")}`;

export const FILES = {
  "package.json": JSON.stringify({ type: "module", scripts: { test: "node --test" } }),
  [TEST_FILE]: testsOf(PARTS),
  "bench.sh": "#!/bin/sh\nnode bench/time.js\n",
  "bench/time.js": `let sum = 0;
for (const part of [${PARTS.join(", ")}]) sum += (await import("../src/part" + part + ".js")).ms;
console.log("time: " + sum);
`,
  ...Object.fromEntries(
    PARTS.map((part) => [sourceOf(part), `${BUG}\n${costLine(MS_AT_START)}\n${filler(part)}`]),
  ),
};

const edit = (part, oldText, newText) =>
  tool("edit", { path: sourceOf(part), edits: [{ oldText, newText }] });
const brokenParts = (box) => PARTS.filter((part) => box.peek(sourceOf(part)).includes(BUG));

/** Six bugs, of which the model mends one a turn. */
export const fixTests = (box) => ({
  goal: "Fix the failing tests",
  options: '--check "npm test" --until-done --protect test',
  budget: 5,
  check: "npm test",
  turnsDone: () => PARTS.length - brokenParts(box).length,
  nextPart: () => brokenParts(box)[0] ?? PARTS[0],
  change: (part) => brokenParts(box).includes(part) && edit(part, BUG, FIX),
  isDone: () => brokenParts(box).length === 0,
  standing: () => `${PARTS.length - brokenParts(box).length} of ${PARTS.length} fixed`,
});

/** What each of the model's six ideas adds to the time. The third is the mishap. */
const IDEAS = [-10, -10, +30, -20, -20, -20];
/** The shell loop needs a target to end at. This one is reached even if the bad idea stays. */
const TARGET = PARTS.length * MS_AT_START + IDEAS.reduce((sum, ms) => sum + ms);

/** Six ideas for a faster program. After them, the model only adds comments. */
export function improveFigure(box) {
  let tried = 0;
  const msOf = (part) => Number(/const ms = (\d+)/.exec(box.peek(sourceOf(part)))[1]);
  const figure = () => PARTS.reduce((sum, part) => sum + msOf(part), 0);
  return {
    goal: "Make the parser faster",
    options:
      '--check ./bench.sh --minimize time --noise 2% --keep-best --protect "bench.sh bench" --patience 10',
    budget: 20,
    check: `[ "$(./bench.sh | cut -d ' ' -f 2)" -le ${TARGET} ]`,
    turnsDone: () => tried,
    nextPart: () => PARTS[tried % PARTS.length],
    change(part) {
      const [now, idea] = [costLine(msOf(part)), IDEAS[tried++]];
      return edit(part, now, idea ? costLine(msOf(part) + idea) : `${now} // Looked at in turn ${tried}.`);
    },
    figure,
    isDone: () => tried >= IDEAS.length && figure() <= TARGET,
    standing: () => `time ${figure()}`,
  };
}
