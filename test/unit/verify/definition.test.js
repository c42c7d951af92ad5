import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import test, { after } from "node:test";
import { Definition } from "../../../features/verify/definition.ts";
import { table } from "../../harness/states.js";

const cwd = mkdtempSync(join(tmpdir(), "pi-loop-definition-"));
after(() => rmSync(cwd, { recursive: true }));
const definition = (command, paths) => new Definition(command, { cwd, fromRoot: (path) => path }, paths);
const definingFiles = (command, paths) => definition(command, paths).files();
const scripts = { pretest: "sh lint.sh", test: "jest", start: "node main.js", deploy: "sh deploy.sh" };
const files = {
  "package.json": JSON.stringify({ scripts }),
  Makefile: "check:\n\tpytest\n",
  "check.sh": "node main.js",
  ...Object.fromEntries(
    ["lint.sh", "deploy.sh", "main.js", "jest.config.js", "pytest.ini", "conftest.py"].map((name) => [
      name,
      "x",
    ]),
  ),
};
for (const [name, text] of Object.entries(files)) writeFileSync(join(cwd, name), text);

table(
  "what a command runs through",
  (command) => definingFiles(command, Object.keys(files)).toSorted().join(" "),
  [
    ["npm test", "jest.config.js lint.sh package.json"],
    ["node --run test", "jest.config.js lint.sh package.json"],
    ["make check", "Makefile conftest.py pytest.ini"],
    ["python -m pytest -q", "conftest.py pytest.ini"],
    ["sh check.sh", "check.sh"],
    ["true", ""],
  ],
);

table("what is a test", (path) => definingFiles("true", [path]).length > 0, [
  ...[
    "test/a.js",
    "a/__tests__/b.js",
    "a.test.ts",
    "a.spec.js",
    "test_a.py",
    "a_test.go",
    "src/CartTest.java",
    "test.js",
  ].map((path) => [path, true]),
  ...["src/latest.js", "contest.py", "testing.js", "specs/plan.md", "spec.md"].map((path) => [path, false]),
]);

table("what configures a tool", ([command, path]) => definingFiles(command, [path]).length > 0, [
  [["npx eslint .", ".eslintignore"], true],
  [["biome check", "biome.jsonc"], true],
  [["pyright", "pyrightconfig.json"], true],
  [["golangci-lint run", ".golangci.yml"], true],
  [["yamllint config.yaml", "config.yaml"], false],
  [["git diff --check", ".gitignore"], false],
  [["go test ./...", "go.mod"], false],
  [["cargo test", "Cargo.toml"], false],
]);

table("the kind of a file", ([command, path]) => definition(command, []).kindOf(path), [
  ...["golden/out.md", "a/__fixtures__/b.log", "expected/a", "_snapshots/a", "e2e/a.ts", "a.snap"].map(
    (path) => [["true", path], "test"],
  ),
  ...["jest.setup.js", "src/setupTests.ts", "__mocks__/fs.js", "babel.config.js"].map((path) => [
    ["jest", path],
    "setup",
  ]),
  [["vitest", "vitest.workspace.ts"], "setup"],
  [["pnpm -r test", "pnpm-workspace.yaml"], "setup"],
  [["pytest", "tests/conftest.py"], "setup"],
  [["cargo test", ".cargo/config.toml"], "setup"],
  ...["node_modules/a/test/b.js", "tests/__pycache__/a.pyc", "tests/README.md", "src/unexpected/a.js"].map(
    (path) => [["npm test", path], undefined],
  ),
]);

test("the scripts of a workspace's packages define its check", () => {
  mkdirSync(join(cwd, "lib"));
  writeFileSync(
    join(cwd, "lib/package.json"),
    JSON.stringify({ scripts: { verify: "sh run.sh && vitest" } }),
  );
  writeFileSync(join(cwd, "lib/run.sh"), "x");
  const all = ["lib/package.json", "lib/run.sh", "lib/vitest.config.ts", "lib/a.js"];
  assert.deepEqual(definingFiles("pnpm -r verify", all).toSorted(), all.slice(0, 3));
});
