// The reference's table of options is made from the table in the code. UPDATE=1 npm run test:unit writes it anew.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import test from "node:test";
import { OPTION_ROWS } from "../../../features/options/table.ts";

const FILE = new URL("../../../docs/reference.md", import.meta.url);
const TABLE = /^\| Option \| Meaning \| Needs \|\n(?:\|.*\n)*/m;
const PAGES = {
  Limits: "#limits",
  Checking: "verifying.md",
  Scores: "verifying.md#scores",
  Git: "git.md",
  "Weak models": "weak-models.md",
};

function row([name, { kind, help, group, needs = [], default: usual }]) {
  const typed = `\`${`--${name} ${kind.placeholder}`.trim().replace("|", "\\|")}\``;
  const meaning = `${help[0].toUpperCase()}${help.slice(1)}${usual ? ` (default ${kind.write(usual)})` : ""}`;
  const needed = needs.map((other) => `\`--${other}\``).join(" or ");
  return `| ${PAGES[group] ? `[${typed}](${PAGES[group]})` : typed} | ${meaning} | ${needed} |\n`;
}

test("the reference has every option as the code has it", () => {
  const groups = ["Running", ...Object.keys(PAGES)];
  const sorted = OPTION_ROWS.toSorted(([, a], [, b]) => groups.indexOf(a.group) - groups.indexOf(b.group));
  const table = `| Option | Meaning | Needs |\n|---|---|---|\n${sorted.map(row).join("")}`;
  if (process.env.UPDATE)
    writeFileSync(
      FILE,
      readFileSync(FILE, "utf8").replace(TABLE, () => table),
    );
  assert.equal(TABLE.exec(readFileSync(FILE, "utf8"))[0], table);
});
