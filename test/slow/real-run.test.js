import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import { assert, doing, scenario, sideBySide, startCommand } from "../harness/scenario.js";

sideBySide("bench:real", () => {
  const script = doing("sed -i 's/+/*/' shapes.py");
  scenario(
    "--model warns that it spends money, and runs a task on the user's model",
    { script },
    async (box) => {
      const options = ["--model", "scripted/worker", "--max-cost", "2", "--out", "../results"];
      const args = [join(ROOT, "bench/real/run.js"), ...options, "area/checked"];
      const run = await startCommand(box, args, { command: process.execPath });
      assert.match(run.stderr, /will spend money: 1 runs? on scripted\/worker\. A loop stops at \$2/);
      assert.equal(box.requests.length, 0);
      assert.equal(await run.exit, 0, run.stderr);
      assert.match(run.stdout, /^\| area\/checked \| yes \| 1 \| 1 \|.*\| done \|$/m);
    },
  );
});
