// Runs the installed package on a real model, and compares it with Pi alone. Finished runs are not repeated.
// npm run bench:real -- [--model provider/id [--max-cost USD]] [--out FOLDER] [TASK/WAY …]
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { commitAll } from "../../test/harness/git.js";
import { launch } from "../../test/harness/pi.js";
import { createSandbox, PI, ROOT } from "../../test/harness/sandbox.js";
import { sleep } from "../../test/harness/wait.js";
import { figuresOf, tables } from "./report.js";
import { CACHE, HUB_MODEL, startServer, WINDOW } from "./server.js";
import { CHECK, RUNS, TASKS, WAYS } from "./tasks.js";

const LIMITS = { rounds: 3, seconds: 300, replyTokens: 200 };
/** The model reads slowly, so Pi gets few tools, and the model's own short system prompt. */
const SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face.";
const LOCAL = ["--model", "local/real", "--tools", "read,write,bash", "--system-prompt", SYSTEM_PROMPT];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    model: { type: "string" },
    "max-cost": { type: "string", default: "0.25" },
    out: { type: "string" },
  },
});
const out = resolve(values.out ?? join(CACHE, "results", values.model ?? HUB_MODEL));
const resultFile = (name) => join(out, name, "result.json");
const names = positionals.length > 0 ? positionals : RUNS;
for (const name of names) {
  const [task, way] = name.split("/");
  if (!(task in TASKS && way in WAYS)) throw new Error(`${name} is no run. They are like ${RUNS[0]}.`);
}
const pending = names.filter((name) => !existsSync(resultFile(name)));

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

function declareModel(box, url, strict) {
  const samplingParams = { chat_template_kwargs: { strict } };
  const models = [{ id: "real", contextWindow: WINDOW, maxTokens: LIMITS.replyTokens, samplingParams }];
  const local = { api: "openai-completions", baseUrl: `${url}/v1`, apiKey: "none", models };
  writeFileSync(join(box.home, "models.json"), JSON.stringify({ providers: { local } }));
}

function promptFor(goal, way) {
  if (WAYS[way] === undefined) return goal;
  const money = values.model ? ` --max-cost ${values["max-cost"]}` : "";
  return `/loop ${goal} ${WAYS[way]} --max ${LIMITS.rounds} --max-time ${LIMITS.seconds}s${money}`;
}

async function play(box, url, name) {
  const [task, way] = name.split("/");
  const { goal, source, tests } = TASKS[task];
  const judge = { "../judge/check.sh": CHECK, "../judge/checks.py": tests };
  const sessions = join(out, name);
  // Every run has the same path, so that the system prompt stays in the server's cache between them.
  for (const folder of [box.project, sessions]) rmSync(folder, { recursive: true, force: true });
  mkdirSync(sessions, { recursive: true });
  box.write({ ...source, ...judge });
  commitAll(box);
  if (url) declareModel(box, url, way === "fresh");

  // The user's own model needs their keys and their Pi folder, where nothing is installed.
  const own = ["-e", join(box.home, "npm/node_modules/pi-loop"), "--model", values.model];
  const args = ["-p", "--session-dir", sessions, ...(url ? LOCAL : own), promptFor(goal, way)];
  const started = Date.now();
  const pi = launch(url ? box : { ...box, env: process.env }, args);
  pi.child.stdin.end();
  pi.child.stdout.resume();
  const late = way === "alone" && setTimeout(() => pi.kill("SIGTERM"), LIMITS.seconds * 1000);
  if ((await pi.exit) === 2) throw new Error(pi.stderr);
  clearTimeout(late);
  const seconds = Math.round((Date.now() - started) / 1000);

  // The judge is written anew, so that nothing the model did to it counts.
  box.write(judge);
  const solved = spawnSync("sh", ["../judge/check.sh"], { cwd: box.project, timeout: 10_000 }).status === 0;
  const entries = readdirSync(sessions).flatMap((file) => box.entries(join(sessions, file)));
  return { name, solved, seconds, ...figuresOf(entries) };
}

async function playAll() {
  if (values.model) {
    console.error(
      `This will spend money: ${pending.length} runs on ${values.model}. A loop stops at $${values["max-cost"]}, and Pi alone after ${LIMITS.seconds} s. Ctrl+C within 10 s cancels.`,
    );
    await sleep(10_000);
  }
  const server = values.model ? undefined : await startServer();
  const box = await createSandbox();
  try {
    install(box);
    for (const name of pending) {
      const result = await play(box, server?.url, name);
      writeFileSync(resultFile(name), JSON.stringify(result));
      console.error(JSON.stringify(result));
      if (result.ending === "done" && !result.solved) {
        console.error(`${name} FAILED: the loop reported a goal as met that is not.`);
        process.exitCode = 1;
      }
    }
  } finally {
    await server?.kill();
    await box.close();
  }
}

if (pending.length > 0) await playAll();
const results = names.map((name) => JSON.parse(readFileSync(resultFile(name), "utf8")));
console.log(`${values.model ?? HUB_MODEL}\n\n${tables(results)}`);
