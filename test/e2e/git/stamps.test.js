// What people type from habit, and what models answer.
import { existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { assert, rounds, scenario, sideBySide, startPi } from "../../harness/scenario.js";

sideBySide("commands", () => {
  scenario(
    "a plain loop spawns no git",
    { files: { "bin/git": "#!/bin/sh\ntouch ../git-ran\nexit 1\n" }, script: rounds() },
    async (box) => {
      box.env.PATH = `${box.project}/bin:${box.env.PATH}`;
      const pi = await startPi(box);
      const trace = join(box.root, "git-ran");
      rmSync(trace, { force: true });
      await pi.type("/loop Work --max 2");
      await pi.notice(/--max limit/);
      assert.ok(!existsSync(trace));
      await pi.type("/loop Work --max 1 --unstick");
      await box.round(3);
      assert.ok(existsSync(trace));
    },
  );
});
