import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import test from "node:test";
import { fullHelp, SHORT_HELP } from "../../../features/command/help.ts";
import { parseCommand } from "../../../features/command/parse.ts";
import { mergeOptions, OPTION_ROWS } from "../../../features/options/table.ts";

const jobs = (text) =>
  [...text.replace(/\n {4}--/g, " --").matchAll(/^ *\/loop ([A-Z].* --max-cost \d+)/gm)].map(([, typed]) =>
    parseCommand(typed),
  );

test("the help fits 16 lines of 78 columns, and has the README's four jobs", () => {
  const lines = SHORT_HELP.split("\n");
  assert.ok(lines.length <= 16 && lines.every((line) => line.length <= 78));
  const readme = jobs(readFileSync(new URL("../../../README.md", import.meta.url), "utf8"));
  assert.deepEqual([jobs(SHORT_HELP).length, jobs(SHORT_HELP)], [4, readme]);
  for (const { options } of readme) assert.deepEqual(mergeOptions({}, options), options);
});

test("help all has every option, within 78 columns", () => {
  for (const [name] of OPTION_ROWS) assert.ok(fullHelp().includes(`  --${name} `), name);
  assert.ok(
    fullHelp()
      .split("\n")
      .every((line) => line.length <= 78),
  );
});
