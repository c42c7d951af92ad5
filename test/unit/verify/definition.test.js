import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { definingFiles } from "../../../features/verify/definition.ts";
import { table } from "../../harness/states.js";

const cwd = mkdtempSync(join(tmpdir(), "pi-loop-definition-"));
after(() => rmSync(cwd, { recursive: true }));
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
  (command) => definingFiles(command, cwd, Object.keys(files)).toSorted().join(" "),
  [
    ["npm test", "jest.config.js lint.sh package.json"],
    ["make check", "Makefile conftest.py pytest.ini"],
    ["python -m pytest -q", "conftest.py pytest.ini"],
    ["sh check.sh", "check.sh"],
    ["true", ""],
  ],
);

table("what is a test", (path) => definingFiles("true", cwd, [path]).length > 0, [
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

table("what configures a tool", ([command, path]) => definingFiles(command, cwd, [path]).length > 0, [
  [["npx eslint .", ".eslintignore"], true],
  [["biome check", "biome.jsonc"], true],
  [["pyright", "pyrightconfig.json"], true],
  [["golangci-lint run", ".golangci.yml"], true],
  [["yamllint config.yaml", "config.yaml"], false],
  [["git diff --check", ".gitignore"], false],
  [["go test ./...", "go.mod"], false],
  [["cargo test", "Cargo.toml"], false],
]);
