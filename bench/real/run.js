// Runs HumanEval on a real model, with a shell loop and with pi-loop. Finished runs are not repeated.
// npm run bench:real -- [--tune] [--model provider/id [--max-cost USD]] [--out FOLDER] [--tasks FILE] [WAY …]
//
// A WAY is shell, checked, unstick or fresh. --tune runs the tuning tasks, and --out keeps the results in that folder.
// --model uses your own Pi model, with real tools. That spends money: each run stops at --max-cost (default 0.25).
import { execFile } from "node:child_process";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import { copyPackage } from "../../test/harness/copies.js";
import { launch } from "../../test/harness/pi.js";
import { createSandbox } from "../../test/harness/sandbox.js";
import { sleep } from "../../test/harness/wait.js";
import { CACHE, HUB_MODEL, humanEval } from "./fetch.js";
import { loadModel, SYSTEM_PROMPT, WINDOW } from "./model.js";
import { figuresOf, table } from "./report.js";
import { ATTEMPTS, CHECK, readTasks, SOLUTION, WAYS } from "./tasks.js";

const AT_ONCE = 4;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    tune: { type: "boolean" },
    model: { type: "string" },
    "max-cost": { type: "string", default: "0.25" },
    out: { type: "string" },
    tasks: { type: "string" },
  },
});
const ways = positionals.length > 0 ? positionals : Object.keys(WAYS);
const unknown = ways.find((way) => !Object.hasOwn(WAYS, way));
if (unknown) throw new Error(`${unknown} is no way. They are: ${Object.keys(WAYS).join(", ")}.`);
const budget = Number(values["max-cost"]);
if (!(budget > 0)) throw new Error("--max-cost takes an amount in dollars.");

const out = resolve(values.out ?? join(CACHE, "results", values.model ?? HUB_MODEL));
/** A copy, so that a resumed benchmark goes on with the code that it began with. */
const extension = join(out, "pi-loop");
const tasks = readTasks(values.tasks ?? humanEval(), values.tune ? "tuning" : "reported");
const folderOf = (way, { number }) => join(out, way, `${number}`);
const resultFile = (way, task) => join(folderOf(way, task), "result.json");

/** The check is written anew, so that nothing the model did to it counts. */
function passes(box, task) {
  box.write({ [CHECK[1]]: task.check });
  const options = { cwd: box.project, env: box.env };
  return new Promise((done) => execFile(CHECK[0], CHECK.slice(1), options, (error) => done(!error)));
}

/** Runs Pi once, and gives what that cost. Pi alone has no limit, so it is ended here when `left` is spent. */
async function runPi(box, args, left) {
  const model = values.model ? ["--model", values.model] : ["--system-prompt", SYSTEM_PROMPT];
  // The user's own model needs their keys and their Pi folder.
  const pi = launch(values.model ? { ...box, env: process.env } : box, [
    "-p",
    "--mode",
    "json",
    ...model,
    ...args,
  ]);
  pi.child.stdin.end();
  let cost = 0;
  for await (const line of createInterface(pi.child.stdout)) {
    const { type, message } = JSON.parse(line);
    if (type === "message_end" && values.model) cost += message.usage?.cost.total ?? 0;
    if (cost >= left) pi.child.kill("SIGTERM");
  }
  if ([1, 2].includes(await pi.exit)) throw new Error(pi.stderr);
  return cost;
}

async function play(box, way, task) {
  const sessions = folderOf(way, task);
  for (const folder of [box.project, sessions]) rmSync(folder, { recursive: true, force: true });
  mkdirSync(sessions, { recursive: true });
  box.write({ [SOLUTION]: task.stub, [CHECK[1]]: task.check });
  const args = ["--no-extensions", "--session-dir", sessions];
  let attempts = 0;
  if (way === "shell") {
    for (let cost = 0; attempts < ATTEMPTS && cost < budget && !(await passes(box, task)); attempts++) {
      cost += await runPi(box, [...args, task.goal], budget - cost);
    }
  } else {
    const limits = `--max ${ATTEMPTS}${values.model ? ` --max-cost ${budget}` : ""}`;
    const command = `/loop --check "${CHECK.join(" ")}" --until-done ${WAYS[way]} ${limits} -- ${task.goal}`;
    await runPi(box, [...args, "-e", extension, command], Infinity);
  }
  const entries = readdirSync(sessions)
    .toSorted()
    .flatMap((file) => box.entries(join(sessions, file)));
  const { ending, ...figures } = figuresOf(entries);
  const solved = await passes(box, task);
  if (ending?.met && !solved) throw new Error(`${sessions}: the loop called a goal met that is not.`);
  return { solved, attempts: ending?.rounds ?? attempts, ...figures };
}

/** `pending` has each task's runs. They follow one another, as their first prompts begin alike. */
async function playAll(pending) {
  console.error("The model's code is executed on this machine.");
  if (values.model) {
    const most = `${pending.flat().length} runs on ${values.model}, each of which stops at $${budget}`;
    console.error(`This will spend money: ${most}. Ctrl+C within 10 s cancels.`);
    await sleep(10_000);
  }
  mkdirSync(out, { recursive: true });
  if (!existsSync(extension)) copyPackage(extension);
  const workers = values.model ? [{}] : await loadModel(AT_ONCE);
  const work = async ({ script, begin }) => {
    const box = await createSandbox(script, { contextWindow: WINDOW, keep: false });
    try {
      while (pending.length > 0) {
        for (const { way, task } of pending.shift()) {
          begin?.();
          const result = JSON.stringify(await play(box, way, task));
          writeFileSync(resultFile(way, task), result);
          console.error(`${way} ${task.number}: ${result}`);
        }
      }
    } finally {
      await box.close();
    }
  };
  await Promise.all(workers.map(work));
}

const isPending = ({ way, task }) => !existsSync(resultFile(way, task));
const pending = tasks.map((task) => ways.map((way) => ({ way, task })).filter(isPending));
if (pending.flat().length > 0) await playAll(pending);
const saved = (way) => tasks.map((task) => JSON.parse(readFileSync(resultFile(way, task), "utf8")));
console.log(
  `${values.model ?? HUB_MODEL}\n\n${table(Object.fromEntries(ways.map((way) => [way, saved(way)])))}`,
);
