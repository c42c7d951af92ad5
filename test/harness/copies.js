// Changed copies of index.ts, and what tsc says to them.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { copyFileSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ROOT } from "./sandbox.js";

export const SOURCE = readFileSync(join(ROOT, "index.ts"), "utf8");
const REGION = /^\/\/ #region (\w+)\n[^]*?^\/\/ #endregion\n/gm;

/** The file without its regions, and with nothing of theirs left in "Assembly". */
export function coreAlone() {
  const names = Array.from(SOURCE.matchAll(REGION), ([, name]) => name);
  assert.deepEqual(names, ["verify", "git", "unstick", "prepare", "exports"]);
  return SOURCE.replace(REGION, "")
    .replace("= [verify, git, unstick];", "= [];")
    .replace(/\.\.\.(?:VERIFY|GIT|UNSTICK|PREPARE)_\w+,?/g, "")
    .replace(/^const ORDER = [^;]*/m, (order) => order.replace(/\[[^\]]*\]/g, '[] as "none"[]'))
    .replace(/(?<=const TASKS: .*)= \{\s*\}/, "= {} as never");
}

export function typeErrors(source) {
  const folder = mkdtempSync(join(tmpdir(), "pi-loop-copy-"));
  writeFileSync(join(folder, "index.ts"), source);
  for (const name of ["package.json", "tsconfig.json"]) copyFileSync(join(ROOT, name), join(folder, name));
  symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
  const { stdout, status } = spawnSync(join(ROOT, "node_modules/.bin/tsc"), {
    cwd: folder,
    encoding: "utf8",
  });
  rmSync(folder, { recursive: true });
  return status === 0 ? "" : stdout || "tsc did not run";
}
