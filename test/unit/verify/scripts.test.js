// Which files a check command names as scripts.
import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import test from "node:test";
import { namedScripts } from "../../../features/verify/scripts.ts";

test("scripts are found however they are started, and data is not", (t) => {
  const cwd = mkdtempSync(join(tmpdir(), "pi-loop-scripts-"));
  t.after(() => rmSync(cwd, { recursive: true }));
  mkdirSync(join(cwd, "sub"));
  for (const name of ["check.sh", "my check.sh", "sub/t.sh", "bare", "data.csv", "run.py"])
    writeFileSync(join(cwd, name), "x\r\n");
  for (const [command, expected] of [
    ...[
      "timeout 60 bash check.sh",
      "CI=1 bash -eu ./check.sh",
      "/bin/bash check.sh 2>&1|tail",
      `bash -c 'true && bash check.sh'`,
      `(bash "${cwd}/check.sh")`,
      'bash "$PWD/check.sh"',
      "bash check.sh data.csv",
    ].map((text) => [text, ["check.sh shell"]]),
    ["cd sub && bash t.sh", ["sub/t.sh shell"]],
    ["for t in sub/*.sh; do sh $t; done", ["sub/t.sh shell"]],
    ['sh "my check.sh"', ["my check.sh shell", "check.sh shell"]],
    ["bash -e bare", ["bare shell"]],
    ["python3 run.py", ["run.py other"]],
    ["diff data.csv bare", []],
  ]) {
    const found = namedScripts(command, cwd);
    assert.deepEqual(
      found.map(({ path, forShell }) => `${path} ${forShell ? "shell" : "other"}`),
      expected,
      command,
    );
  }
});
