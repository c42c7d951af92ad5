import { join } from "node:path";
import { ROOT } from "../harness/sandbox.js";
import { assert, doing, scenario, sideBySide, startCommand } from "../harness/scenario.js";

sideBySide("bench:real", () => {
  const script = doing("echo 'echo $(($1 + $2))' > add.sh");
  scenario(
    "--model warns that it spends money, and runs a task on the user's model",
    { script },
    async (box) => {
      box.env.SESSIONS = join(box.root, "sessions");
      const args = [join(ROOT, "bench/real/run.js"), "--model", "scripted/worker", "--max-cost", "2", "1"];
      const run = await startCommand(box, args, { command: process.execPath });
      assert.match(run.stderr, /will spend money: 1 runs? on scripted\/worker, each up to \$2/);
      assert.equal(box.requests.length, 0);
      assert.equal(await run.exit, 0, run.stderr);
      assert.match(run.stdout, /^\| test \| plain \| 1 \| 0 \|.*\| done, exit 0 \| yes \|$/m);
    },
  );
});
