// Fetches real test runners into .real/runners, once. Rust has to be installed.
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../test/harness/sandbox.js";

export const RUNNERS = join(ROOT, ".real/runners");
/** The tests of the package qs need these. */
const FOR_QS =
  "tape side-channel es-define-property for-each mock-property iconv-lite@0.5 safer-buffer object-inspect es-value-fixtures has-symbols has-bigints has-proto has-override-mistake has-property-descriptors";

export function fetchRunners() {
  if (existsSync(join(RUNNERS, "python/bin/pytest"))) return;
  mkdirSync(RUNNERS, { recursive: true });
  writeFileSync(join(RUNNERS, "package.json"), "{}");
  const run = (command, ...args) => execFileSync(command, args, { cwd: RUNNERS, stdio: ["ignore", 2, 2] });
  run("npm", "install", "vitest", "jest", "pnpm@10", ...FOR_QS.split(" "));
  run("python3", "-m", "venv", "python");
  run("python/bin/pip", "install", "-q", "-U", "setuptools", "wheel", "pyyaml", "pytest");
}
