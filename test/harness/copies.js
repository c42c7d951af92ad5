// Copies of the package, changed or not, and what tsc says to them.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { cpSync, globSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ROOT } from "./sandbox.js";

export const SOURCES = ["index.ts", ...globSync("features/**/*.ts", { cwd: ROOT }).toSorted()];

export function copyPackage(to) {
  for (const name of ["index.ts", "features", "package.json", "package-lock.json"]) {
    cpSync(join(ROOT, name), join(to, name), { recursive: true });
  }
}

/** Each edit is made in the first file that has its text. Gives the copy, and the place of each edit as tsc names it. */
export function changedCopy(edits) {
  const folder = mkdtempSync(join(tmpdir(), "pi-loop-copy-"));
  copyPackage(folder);
  const read = (file) => readFileSync(join(folder, file), "utf8");
  const places = edits.map(([right, wrong]) => {
    const file = SOURCES.find((name) => read(name).split(right).length > 1);
    assert.ok(file, `The source has no ${right}`);
    const line = read(file).split(right)[0].split("\n").length;
    writeFileSync(join(folder, file), read(file).replace(right, wrong));
    return `${file}(${line},`;
  });
  return { folder, places };
}

function outputOn(edits, tool, args) {
  const { folder, places } = changedCopy(edits);
  for (const name of ["tsconfig.json", "tsconfig.lone.json", ".oxlintrc.json"])
    cpSync(join(ROOT, name), join(folder, name));
  symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
  const { stdout } = spawnSync(join(ROOT, "node_modules/.bin", tool), args, {
    cwd: folder,
    encoding: "utf8",
  });
  rmSync(folder, { recursive: true });
  return { errors: stdout, places };
}

export const typeErrors = (edits, project = "tsconfig.json") => outputOn(edits, "tsc", ["-p", project]);
export const lintErrors = (edits) => outputOn(edits, "oxlint", ["features"]).errors;
