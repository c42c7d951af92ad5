import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync } from "node:zlib";
import { ROOT } from "../harness/sandbox.js";
import { assert, say, scenario, sideBySide, startCommand, write } from "../harness/scenario.js";

const task = (number) => ({
  task_id: `Made/${number}`,
  prompt: "def two():\n    pass\n",
  entry_point: "two",
  test: "def check(candidate):\n    assert candidate() == 2\n",
});

sideBySide("bench:real", () => {
  // Only a model that has been shown the failure twice gets it right.
  const script = ({ afterTool, round }) =>
    afterTool ? say("Written.") : write("solution.py", `def two():\n    return ${round || 1}\n`);
  scenario("--model warns, keeps to its cost and its tasks, and resumes", { script }, async (box) => {
    writeFileSync(
      join(box.root, "tasks.gz"),
      gzipSync([0, 1, 2, 3].map((number) => JSON.stringify(task(number))).join("\n")),
    );
    const options = [
      "--model",
      "scripted/worker",
      "--max-cost",
      "0.55",
      "--out",
      "../results",
      "--tasks",
      "../tasks.gz",
    ];
    const start = () =>
      startCommand(box, [join(ROOT, "bench/real/run.js"), ...options, "shell", "checked"], {
        command: process.execPath,
      });
    const run = await start();
    assert.equal(box.requests.length, 0);
    assert.equal(await run.exit, 0, run.stderr);
    assert.match(
      run.stderr,
      /code is executed[^]*will spend money: 2 runs on scripted\/worker, each of which stops at \$0\.55/,
    );
    assert.match(
      run.stdout,
      /^\| shell \| 0 of 1 \| 0 \| +\| +\| 1 of 1 \| 3 \|.*\n\| checked \| 1 of 1 \| 0 \| 1 \| 0 \| 0 of 1 \| 2 \|/m,
    );
    const [sent, again] = [box.requests.length, await start()];
    assert.deepEqual([await again.exit, again.stdout, box.requests.length], [0, run.stdout, sent]);
  });
});
