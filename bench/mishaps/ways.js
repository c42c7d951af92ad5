// The ways to run a job. Each is a line for the shell, or one that is typed into a Pi with a UI.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { startPi } from "../../test/harness/pi.js";
import { ROOT } from "../../test/harness/sandbox.js";

/** A shell loop would go on for ever if the benchmark were interrupted. */
const running = new Set();
process.on("exit", () => running.forEach((run) => void run.kill("SIGTERM")));
process.on("SIGINT", () => process.exit(130));

/** The command sees `variables`. It has a process group of its own, so that a kill ends its Pi too. */
function inShell(box, command, variables) {
  const env = { ...box.env, ...variables };
  const child = spawn("sh", ["-c", command], { cwd: box.project, env, detached: true, stdio: "ignore" });
  const run = {};
  running.add(run);
  const closed = once(child, "close").then(([code]) => {
    running.delete(run);
    run.code = code;
  });
  run.kill = (signal) => {
    if (running.has(run)) process.kill(-Number(child.pid), signal);
    return closed;
  };
  return run;
}

/** Such a Pi stays open, so it has no exit code, and the benchmark stops it once the job is done. */
async function typed(box, extension, line) {
  const pi = await startPi({ ...box, load: ["-e", extension] }, "--continue");
  void pi.send("prompt", { message: line });
  return { kill: pi.kill, staysOpen: true };
}

const ONE_TURN = 'pi -p --continue "$goal"; sleep 5';

/** `terms` has the job's `goal` and `check`, and the `budget` in dollars. `turns` is a budget that a shell can count. */
export const WAYS = {
  "Lone file"(box, { goal }) {
    const file = join(box.root, "loop.ts");
    copyFileSync(join(ROOT, "index.ts"), file);
    return typed(box, file, `/loop ${goal}`);
  },
  Package: (box, { goal, options, budget }) =>
    inShell(box, 'exec pi -p --continue -e "$package" "$command"', {
      package: ROOT,
      command: `/loop ${goal} ${options} --max-cost ${budget}`,
    }),
  "Shell loop"(box, { goal, check, turns }) {
    const count = turns ? `[ $((n += 1)) -le ${turns} ] || exit 3; ` : "";
    return inShell(box, `until ${check}; do ${count}${ONE_TURN}; done`, { goal });
  },
};

/** Another extension's way. `start` is typed into Pi if it begins with a slash, and is else a line for the shell. */
export function otherWay(extension, start) {
  return (box, { goal, check, budget }) => {
    const variables = { EXTENSION: extension, goal, check, budget: `${budget}` };
    if (!start.startsWith("/")) return inShell(box, start, variables);
    return typed(
      box,
      extension,
      start.replace(/\$(goal|check|budget)\b/g, (_, name) => variables[name]),
    );
  };
}
