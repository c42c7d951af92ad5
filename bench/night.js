// Counts the requests of an eight-hour night on the policy alone, for this version and the first release.
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as loop from "../index.ts";
import { call, error, reply, tick } from "../test/harness/entries.js";
import { ROOT } from "../test/harness/sandbox.js";

const FIRST_RELEASE = "874f43e";
const SECONDS = 8 * 3600;
const BLOCKED = "LOOP_BLOCKED: I need the key.";
const LIMIT = "429 You have hit your usage limit. Resets in 12d 4h.";

const GREEN = { passed: true, status: "exit 0", output: "" };
const works = ({ round }) => [...call("bash", { command: `echo ${round}` }), reply(`Did ${round}.`)];

/** The first release has no --watch, so there the same check runs with the same delay. */
const NIGHTS = [
  { name: "watching a green check", most: 0, options: { check: "c", watch: true, delay: 60 }, model: works },
  { name: "blocked", most: 130, model: () => [reply(BLOCKED)] },
  {
    name: "blocked, after a tool call each round",
    model: (at) => [...works(at).slice(0, -1), reply(BLOCKED)],
  },
  { name: "under a usage limit with a stated reset", most: 35, model: () => [error(LIMIT)] },
];

const requestsIn = (entries) => entries.filter(({ message }) => message.role === "assistant").length;

async function importRelease() {
  const folder = mkdtempSync(join(tmpdir(), "pi-loop-release-"));
  writeFileSync(
    join(folder, "index.mts"),
    execFileSync("git", ["show", `${FIRST_RELEASE}:index.ts`], { cwd: ROOT }),
  );
  symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
  const release = await import(join(folder, "index.mts"));
  rmSync(folder, { recursive: true });
  return release;
}

/** Asks `next` all night, on a clock of its own. An attempt at a round and a check take a second each. */
function play({ options = {}, model }) {
  const { afterCheck, afterRun, judged, next, patched } = loop.internals;
  let [state, entries, requests] = [loop.turnedOn(loop.INITIAL, "G", options, 0), [], 0];
  for (let now = 1; now < SECONDS * 1000;) {
    const step = next(state, { now, cost: 0, since: 0, notBefore: 0, done: [] });
    if (step.do === "wait") now = step.until;
    else if (step.do === "judge") state = judged(state, now);
    else if (step.task?.name === "recheck")
      state = patched(state, afterCheck(state, GREEN, (now += 1000), 1000));
    else if (step.do === "send") {
      const added = model({ round: loop.opened(state).iteration });
      const earlier = state.open ? entries : [];
      state = loop.opened(state);
      entries = [...earlier, tick(state.iteration, now), ...added];
      requests += requestsIn(added);
      state = afterRun({ ...loop.emptyLog(), state }, loop.readRounds(entries), { now: (now += 1000) });
    } else throw new Error(`These nights have no ${step.task?.name ?? step.do}`);
  }
  return requests;
}

function playRelease(release, { options = {}, model }) {
  let state = release.turnedOn(release.INITIAL, "G", options, 0);
  let [requests, errors] = [0, 0];
  for (let now = 0; now < SECONDS * 1000;) {
    state = release.opened(state);
    const entries = model({ round: state.iteration });
    const [round] = release.readRounds([tick(state.iteration), ...entries]);
    const [failed] = round.errors;
    const failure = failed && {
      kind: release.errorKind(failed),
      count: ++errors,
      repeats: errors,
      retryAfter: 0,
    };
    const check = options.check && GREEN;
    const facts = { trigger: "silence", now, cost: 0, restarts: 0, earlier: [], round, failure, check };
    const decided = release.decide(state, { ...facts, claim: release.readClaim(round.reply) });
    state = decided.state;
    requests += requestsIn(entries);
    now += (decided.plan.wait + (check ? 2 : 1)) * 1000;
  }
  return requests;
}

export async function nights() {
  const release = await importRelease();
  return NIGHTS.map((night) => ({ ...night, before: playRelease(release, night), now: play(night) }));
}
