// Which files a check command names as scripts.
import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import test from "node:test";
import { namedScripts, traceCheck } from "../../../features/verify/scripts.ts";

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
    ["for t in sub/*.sh; do sh $t; done", []],
    [". ./bare && true", ["bare shell"]],
    ['test "$(sh check.sh)" = 0', ["check.sh shell"]],
    ["grep -r x . data.csv", []],
    ["grep bash data.csv", []],
    ["grep TODO run.py | wc -l", []],
    ["python3 -m mypy run.py", []],
    ["python3 -m pytest run.py", ["run.py other"]],
    ["shellcheck check.sh", []],
    ['sh "my check.sh"', ["my check.sh shell"]],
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

function project(t, files) {
  const root = mkdtempSync(join(tmpdir(), "pi-loop-scripts-"));
  t.after(() => rmSync(root, { recursive: true }));
  const cwd = join(root, "project");
  for (const folder of [cwd, join(root, "outside")]) mkdirSync(folder);
  for (const [name, text] of Object.entries(files)) writeFileSync(join(cwd, name), text, { mode: 0o755 });
  return cwd;
}
const traced = (command, cwd) => traceCheck(command, cwd).scripts.map(({ path }) => path);

test("a script leads to nothing outside the project, though the user's own command may", (t) => {
  const wrapper = `#!/bin/sh
cd ../outside; for f in *; do sh a.sh; done; sh ../outside/a.sh; sh link.sh; "$(dirname "$0")/inner.sh"`;
  const cwd = project(t, { wrapper, "inner.sh": "true", "../outside/a.sh": "secret" });
  symlinkSync("../outside/a.sh", join(cwd, "link.sh"));
  assert.deepEqual(traced("./wrapper test", cwd), ["wrapper", "inner.sh"]);
  assert.doesNotMatch(traceCheck("./wrapper test", cwd).text, /secret/);
  assert.deepEqual(traced("sh ../outside/a.sh", cwd), ["../outside/a.sh"]);
});

test("a manifest of any shape is read without an error", (t) => {
  for (const text of [
    '{"scripts":null}',
    "null",
    "[]",
    "5",
    "{",
    '{"scripts":{"test":5}}',
    '{"scripts":"test"}',
  ])
    assert.deepEqual(traced("npm test", project(t, { "package.json": text })), [], text);
});
