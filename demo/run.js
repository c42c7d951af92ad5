// Plays the story of test/harness/story.js in Pi's terminal UI, or in print mode without a terminal.
// Arguments are passed on to Pi.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createSandbox, PI } from "../test/harness/sandbox.js";
import { commitAll } from "../test/harness/git.js";
import { COMMAND, FILES, story } from "../test/harness/story.js";
import { sleep } from "../test/harness/wait.js";

const NOTICE =
  "pi-loop demo: both models are scripted, so it needs no API key and costs nothing. Pi, the edits and the tests are real.";
const interactive = process.stdin.isTTY && process.stdout.isTTY;

const script = story();
async function atReadingPace(request) {
  if (interactive) await sleep(1500);
  return script(request);
}

const banner = `export default (pi) => pi.on("session_start", (_event, ctx) =>
  ctx.ui.setWidget("demo", [${JSON.stringify(`${NOTICE} Ctrl+D leaves.`)}], { placement: "belowEditor" }));`;
const box = await createSandbox(atReadingPace, { files: FILES, extensions: { "banner.js": banner } });
commitAll(box);
console.error(`${NOTICE}\n\n${COMMAND}\n`);

const pi = spawn(PI, [...(interactive ? [] : ["-p"]), ...box.load, ...process.argv.slice(2), COMMAND], {
  cwd: box.project,
  env: { ...box.env, TERM: process.env.TERM, COLORTERM: process.env.COLORTERM },
  stdio: [interactive ? "inherit" : "ignore", "inherit", "inherit"],
});
// Pi gets Ctrl+C too; this process only has to outlive it, to clean up.
process.on("SIGINT", () => {});
[process.exitCode] = await once(pi, "close");
await box.close();
