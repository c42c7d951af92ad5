// With the regions of index.ts deleted and FEATURES emptied, the rest must compile and pass the plain loop's tests.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import {
  copyFileSync,
  globSync,
  mkdtempSync,
  readFileSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ROOT } from "./harness/sandbox.js";

const REGION = /^\/\/ #region (\w+)\n[^]*?^\/\/ #endregion\n/gm;
const source = readFileSync(join(ROOT, "index.ts"), "utf8");
const names = Array.from(source.matchAll(REGION), ([, name]) => name);
assert.deepEqual(names, ["verify", "git", "unstick", "prepare", "exports"]);
const core = source.replace(REGION, "").replace("= [verify, git, unstick, prepare];", "= [];");
const featureWords =
  /\b(?:verify|git|unstick|prepare|checkpoints?|keep-best|protect|reviewer|rescue)\b(?! your work)/i;
assert.equal(featureWords.exec(core)?.[0], undefined, "the core names a feature");

const folder = mkdtempSync(join(tmpdir(), "pi-loop-core-"));
process.on("exit", () => rmSync(folder, { recursive: true }));
writeFileSync(join(folder, "index.ts"), core);
for (const name of ["package.json", "tsconfig.json"]) copyFileSync(join(ROOT, name), join(folder, name));
symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
execFileSync("tsc", { cwd: folder, stdio: "inherit" });
console.log(`The core alone compiles: ${core.split("\n").length} of ${source.split("\n").length} lines.`);

const tests = globSync(join(ROOT, "test/e2e/core/*.test.js"));

execFileSync(process.execPath, ["--test", "--test-concurrency=32", "--test-reporter=spec", ...tests], {
  env: { ...process.env, EXTENSION: folder },
  stdio: "inherit",
});
