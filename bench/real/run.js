// Loops the installed package on a real model, and fails if a run breaks the contract.
// npm run bench:real -- [--hub-model NAME] [--model provider/id [--max-cost USD]] [NUMBER OF A RUN …]
import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { launch } from "../../test/harness/pi.js";
import { createSandbox, PI, ROOT } from "../../test/harness/sandbox.js";
import { commitAll } from "../../test/harness/git.js";
import { sleep, until } from "../../test/harness/wait.js";
import { HEADER, report } from "./report.js";
import { CACHE, HUB_MODELS, startServer, WINDOW } from "./server.js";
import { RUNS, TASKS } from "./tasks.js";

const LIMITS = "--max 10 --max-time 150s";
const REPLY_TOKENS = 160;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    model: { type: "string" },
    "max-cost": { type: "string", default: "0.25" },
    "hub-model": { type: "string" },
  },
});
const runs = [...RUNS.entries()].filter(
  ([i, { local }]) =>
    !(local && values.model) && (positionals.length === 0 || positionals.includes(`${i + 1}`)),
);

function install(box) {
  const options = { env: box.env, encoding: "utf8" };
  const [{ filename }] = JSON.parse(
    execFileSync("npm", ["pack", "--json", "--pack-destination", box.root], { ...options, cwd: ROOT }),
  );
  execFileSync(PI, ["install", `npm:pi-loop@file:${join(box.root, filename)}`], {
    ...options,
    cwd: box.project,
  });
}

function declareModel(box, { api = "openai-completions", window = WINDOW }) {
  const baseUrl = api === "anthropic-messages" ? server.url : `${server.url}/v1`;
  const models = [{ id: "real", contextWindow: window, maxTokens: REPLY_TOKENS }];
  writeFileSync(
    join(box.home, "models.json"),
    JSON.stringify({ providers: { local: { api, baseUrl, apiKey: "none", models } } }),
  );
}

async function play(box, run, sessions) {
  const { goal, options, files } = TASKS[run.task];
  // Every run has the same path, so that Pi's own prompt stays in the server's cache between them.
  rmSync(box.project, { recursive: true });
  rmSync(sessions, { recursive: true, force: true });
  mkdirSync(sessions, { recursive: true });
  box.write(files);
  commitAll(box);
  if (server) declareModel(box, run);

  // The user's own model needs their keys and their Pi folder, where nothing is installed.
  const own = values.model && ["-e", join(box.home, "npm/node_modules/pi-loop"), "--model", values.model];
  const start = (...args) => {
    const all = ["-p", "--session-dir", sessions, ...(own || ["--model", "local/real"]), ...args];
    const pi = launch(own ? { ...box, env: process.env } : box, all);
    pi.child.stdin.end();
    pi.child.stdout.resume();
    return pi;
  };
  const entries = () => readdirSync(sessions).flatMap((name) => box.entries(join(sessions, name)));
  let pi = start(
    `/loop ${goal} ${options} ${run.flags} ${LIMITS}${own ? ` --max-cost ${values["max-cost"]}` : ""}`,
  );
  const inRound2 = async () =>
    entries().some(({ details }) => details?.round === 2) && (!server || (await server.isGenerating()));
  if (run.fault) await until(async () => pi.exited || (await inRound2()), 300);
  const faulted = run.fault && !pi.exited;
  if (faulted && run.fault === "server") {
    await server.kill();
    await sleep(8000);
    await server.start();
  } else if (faulted) {
    await pi.kill();
    pi = start("--continue", "/loop");
  }
  const code = await pi.exit;
  if (!server && code === 2) throw new Error(pi.stderr);
  // The model may have changed the check, so the task is judged by the original.
  const solved =
    spawnSync("sh", ["-c", files["check.sh"]], { cwd: box.project, timeout: 10_000 }).status === 0;
  return { entries: entries(), code, solved, faulted };
}

if (values.model) {
  const most = (runs.length * Number(values["max-cost"])).toFixed(2);
  console.error(
    `This will spend money: ${runs.length} runs on ${values.model}, each up to $${values["max-cost"]} and one response, so about $${most} at most. Ctrl+C within 10 s cancels.`,
  );
  await sleep(10_000);
}
const server = values.model
  ? undefined
  : await startServer(values["hub-model"] ? [values["hub-model"]] : HUB_MODELS);
const box = await createSandbox();
const started = Date.now();
try {
  install(box);
  console.log(`${values.model ?? server.name}, ${LIMITS}\n\n${HEADER}`);
  for (const [i, run] of runs) {
    const outcome = await play(box, run, join(process.env.SESSIONS ?? join(CACHE, "sessions"), `${i + 1}`));
    const { line, violations } = report(run, outcome, Boolean(server));
    console.log(line);
    for (const violation of violations) console.error(`Run ${i + 1} FAILED: ${violation}.`);
    if (violations.length > 0) process.exitCode = 1;
  }
  console.log(`\n${Math.round((Date.now() - started) / 60_000)} minutes.`);
} finally {
  await server?.kill();
  await box.close();
}
