import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../harness/sandbox.js";
import { assert, rounds, scenario, sideBySide, startPi } from "../../harness/scenario.js";

sideBySide("state", () => {
  scenario(
    "a stored session of format 1 opens whole, and resumes within its limits",
    { script: rounds() },
    async (box) => {
      const stored = readFileSync(join(ROOT, "test/fixtures/format-1.jsonl"), "utf8").replaceAll(
        "/project",
        box.project,
      );
      box.write({ "session.jsonl": stored });
      const pi = await startPi(box, "--session", "session.jsonl");
      await pi.notice(/--max limit/);
      const work = box.requests.filter(({ model }) => model === "worker");
      assert.deepEqual(
        work.map(({ round }) => round),
        [3, 3, 4, 4],
      );
      assert.match(work[0].text, /Use tabs[^]*Raise the project's score[^]*Score: 3 .* Best: 5[^]*too low/);
      assert.match(await pi.command("/loop status"), /Cost +\$1\.10\/\$9/);
      assert.ok(box.peek("session.jsonl").startsWith(stored));
      assert.ok(!pi.notices.some((text) => text.includes("damaged")));
    },
  );
});
