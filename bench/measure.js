// Measurements on real Pi processes. Each returns plain numbers.
import { copyFileSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { INITIAL } from "../features/policy/stored.ts";
import { instruction } from "../test/harness/states.js";
import { extendsRequest, HANG, rounds, say, SUMMARY, tool } from "../test/harness/model.js";
import { startPi } from "../test/harness/pi.js";
import { createSandbox, ROOT } from "../test/harness/sandbox.js";
import { until } from "../test/harness/wait.js";

const FLOOR = join(import.meta.dirname, "floor.js");
/** After a compaction the floor sends two user turns in a row, so its server is not strict. */
const loading = (extension) => ({ load: ["-e", extension], strict: extension !== FLOOR });

/**
 * What the server reports for each message, about the true average. By size, retired instructions would
 * let the loop fit more rounds between two compactions, and a race would compare different contexts.
 */
const TOKENS_A_MESSAGE = 53;

const FILES = { notes: "One line of notes.\n", "PROGRESS.md": "Going well.\n" };
/** No two rounds make the same call, or the loop would rightly slow down. */
const readNotes = (round) => tool("read", { path: "notes", limit: round });

export const median = (values) => values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];
export async function timed(work) {
  const started = performance.now();
  await work();
  return performance.now() - started;
}

export const peakMegabytes = (pid) =>
  Number(/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${pid}/status`, "utf8"))[1]) / 1024;

/** A Pi whose requests wait until `step` answers them, so that two can take turns. */
async function contestant(extension, goal) {
  let arrival = Promise.withResolvers();
  const script = (request) => new Promise((reply) => arrival.resolve({ request, reply }));
  const box = await createSandbox(script, { ...loading(extension), files: FILES, keep: false });
  box.env.INSTRUCTION_LENGTH = instruction({ ...INITIAL, goal, iteration: 100 }).length;
  const pi = await startPi(box);
  await pi.type(`/loop ${goal}`);
  let waiting = await arrival.promise;
  const tally = { gaps: [], requests: 0, extending: 0, compactions: 0, instruction: 0 };
  let round = 0;

  async function answer(reply) {
    const before = waiting;
    arrival = Promise.withResolvers();
    before.reply({ ...reply, usage: { prompt_tokens: TOKENS_A_MESSAGE * before.request.messages.length } });
    waiting = await arrival.promise;
  }

  async function step() {
    const { request } = waiting;
    const sent = performance.now();
    await answer(request.afterTool ? say("The notes are in order.") : readNotes(++round));
    if (waiting.request.isSummary) {
      while (waiting.request.isSummary) await answer(SUMMARY);
      tally.compactions++;
      return;
    }
    if (request.afterTool) tally.gaps[round] = waiting.request.arrived - sent;
    tally.requests++;
    if (extendsRequest(waiting.request, request)) tally.extending++;
    tally.instruction = Math.max(tally.instruction, Buffer.byteLength(waiting.request.instruction ?? ""));
  }
  return { box, pi, step, tally, bytes: () => statSync(box.sessionFiles()[0]).size };
}

async function statusTime({ pi }) {
  const times = [];
  for (let i = 0; i < 9; i++) times.push(await timed(() => pi.type("/loop status")));
  return median(times);
}

/** Runs the floor and pi-loop for `count` rounds, turn and turn about. */
export async function race(count, goal, keepSessionAs) {
  const pair = [await contestant(FLOOR, goal), await contestant(ROOT, goal)];
  const before = pair.map(({ bytes }) => bytes());
  for (let i = 0; i < 2 * count; i++) {
    // Going second is slower, so they swap places every round.
    for (const { step } of i % 4 < 2 ? pair : pair.toReversed()) await step();
  }
  const [floor, loop] = pair.map(({ pi, tally, bytes }, i) => ({
    ...tally,
    gap: median(tally.gaps.filter(Boolean)),
    memory: peakMegabytes(pi.pid),
    growth: (bytes() - before[i]) / count,
  }));
  // The machine's speed drifts from second to second, so each gap is set against the floor's in the same round.
  const ratios = {
    gap: median(loop.gaps.map((gap, round) => gap / floor.gaps[round]).filter(Boolean)),
    memory: loop.memory / floor.memory,
  };
  loop.status = await statusTime(pair[1]);
  for (const { pi } of pair) await pi.kill();
  if (keepSessionAs) copyFileSync(pair[1].box.sessionFiles()[0], keepSessionAs);
  for (const { box } of pair) await box.close();
  return { floor, loop, ratios };
}

/** Milliseconds from starting Pi on a copy of `session` to its first request. The floor is prompted at once. */
export async function resume(session, repeats = 7) {
  const [header, ...entries] = readFileSync(session, "utf8").split("\n");
  const times = { floor: [], loop: [] };
  for (let i = 0; i < repeats; i++) {
    for (const [name, extension] of [
      ["floor", FLOOR],
      ["loop", ROOT],
    ]) {
      const box = await createSandbox(() => HANG, loading(extension));
      box.write({
        "session.jsonl": [JSON.stringify({ ...JSON.parse(header), cwd: box.project }), ...entries].join("\n"),
      });
      const started = performance.now();
      const pi = await startPi(box, "--session", "session.jsonl");
      if (name === "floor") await pi.type("Continue.");
      times[name].push((await until(() => box.requests[0])).arrived - started);
      await box.close();
    }
  }
  return { floor: median(times.floor), loop: median(times.loop) };
}

/** The size in bytes of each round's first request under --fresh. */
export async function freshSizes(count, correction) {
  const sizes = [];
  const work = rounds({ last: count, act: readNotes });
  let remembered;
  const script = async (request) => {
    if (request.last === correction) return say("Will do.");
    if (!request.afterTool) sizes[request.round] = request.size;
    if (request.round === 3 && request.afterTool) await pi.type(correction);
    remembered = request.text.includes(correction);
    return work(request);
  };
  const box = await createSandbox(script, { files: FILES, keep: false });
  const pi = await startPi(box);
  await pi.type("/loop Keep the notes in order --fresh");
  await until(() => sizes.length > count, 1200);
  await box.close();
  return { sizes, remembered };
}

/** How far a check that prints 500 MB raises Pi's peak memory, in megabytes. */
export async function floodMemory() {
  const box = await createSandbox(() => HANG);
  const pi = await startPi(box);
  const peakAfter = async (check) => {
    const sent = box.requests.length;
    await pi.type(`/loop Work --check "${check}"`);
    await until(() => box.requests.length > sent, 120);
    await pi.type("/loop-off-now");
    await pi.idle();
    return peakMegabytes(pi.pid);
  };
  const quiet = await peakAfter("true");
  const flooded = await peakAfter("yes a line of test output | head -c 500000000");
  await box.close();
  return flooded - quiet;
}
