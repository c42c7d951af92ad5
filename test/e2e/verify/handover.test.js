import { execFileSync } from "node:child_process";
import { mkdirSync, rmSync, truncateSync, appendFileSync } from "node:fs";
import { join } from "node:path";
import {
  assert,
  bash,
  compactions,
  rounds,
  scenario,
  sharedPi,
  sideBySide,
  steps,
} from "../../harness/scenario.js";

sideBySide("handover", () => {
  const goal = "g".repeat(5000);
  scenario(
    "the summary is bounded whatever PROGRESS.md is, with a check and a long goal too",
    { script: steps() },
    async (box) => {
      const path = join(box.project, "PROGRESS.md");
      const forms = [
        () => {},
        () => mkdirSync(path),
        () => execFileSync("mkfifo", [path]),
        () => {
          box.write({ "PROGRESS.md": "start" });
          truncateSync(path, 100_000_000);
          appendFileSync(path, `${"x".repeat(20_000)} the end`);
        },
      ];
      box.model.script = rounds({
        last: 4,
        act: (n) => {
          rmSync(path, { recursive: true, force: true });
          forms[n - 1]();
          return bash(`echo ${n}`);
        },
        report: (n) => `${n} long `.repeat(5000),
      });
      const pi = await sharedPi(box);
      await pi.type(`/loop ${goal} --fresh --check "false"`);
      const last = await box.round(5);
      assert.equal(compactions(box).length, 4);
      assert.ok(compactions(box).every(({ summary }) => summary.length <= 24_000 + goal.length));
      assert.match(last.text, /x the end/);
      assert.equal(last.text.split(goal).length, 2, "the goal stands once");
    },
  );
});
