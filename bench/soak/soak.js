// One soak: a real Pi, seeded faults at random moments, and the invariants that must hold throughout.
import { execFileSync } from "node:child_process";
import { readdirSync, readlinkSync } from "node:fs";
import { chainIn, commitAll, usersState } from "../../test/harness/git.js";
import { CONTROLS, startPi, SWALLOW } from "../../test/harness/pi.js";
import { createSandbox } from "../../test/harness/sandbox.js";
import { sleep, until } from "../../test/harness/wait.js";
import { FAULTS, gitWithFaults, OPTIONS, SLOW } from "./faults.js";
import { World } from "./world.js";

/** The Lehmer generator of Park and Miller. */
function seeded(seed) {
  let state = (seed * 7919 + 104_729) % 2_147_483_647;
  return () => (state = (state * 48_271) % 2_147_483_647) / 2_147_483_647;
}

/** Shuffled decks of all faults, so that even a short soak meets every kind. */
function deal(count, random) {
  const faults = [];
  for (let deck = 0; faults.length < count; deck++) {
    const names = Object.keys(FAULTS).filter((name) => deck % 4 === 0 || !SLOW.includes(name));
    while (names.length > 0) faults.push(...names.splice(Math.floor(random() * names.length), 1));
  }
  return faults.slice(0, count);
}

function processesIn(directory) {
  return readdirSync("/proc").filter((pid) => {
    try {
      return readlinkSync(`/proc/${pid}/cwd`) === directory;
    } catch {
      return false;
    }
  });
}

/** Two rounds at once show in the session as an instruction that cuts into a round under way. */
function checkSession(box, world) {
  let underWay = false;
  for (const { customType, data, message } of box.entries(box.sessionFiles()[0])) {
    if (customType === "pi-loop-tick") {
      world.expect(!underWay, "two rounds ran at once");
      underWay = true;
    }
    if (message?.role === "assistant") underWay = message.stopReason === "toolUse";
    // A crash, a reload or a stop ends a round without a last reply.
    if (data?.owner || data?.phase === "off") underWay = false;
  }
}

/** Under --keep-best each round writes a file of its own, which must be in the chain under that round's name. */
function checkGit({ box, git, world, usersState: expected }) {
  world.expect(usersState(git) === expected, "HEAD, the index or the stash changed");
  const commits = git("log", "--format=%x00%s", "--name-only", chainIn(git)).split("\0");
  const began = new Map();
  let keepsBest = false;
  for (const { customType, data, details } of box.entries(box.sessionFiles()[0])) {
    if (data?.options) keepsBest = Boolean(data.options["keep-best"]);
    if (customType === "pi-loop-tick")
      began.set(details.round, keepsBest && (began.get(details.round) ?? true));
    const { round, report } = data?.row ?? {};
    if (!began.get(round) || !report || !world.wrote.has(round)) continue;
    const saved = commits.some(
      (text) => text.startsWith(`Round ${round}: `) && text.includes(`\nwork-${round}\n`),
    );
    world.expect(saved, `round ${round} is not in the chain`);
  }
}

/** After a guarded round, the protected file is as it was, and the files have the score that the model is told. */
function watchFiles({ box, world }) {
  let last;
  world.onRound = ({ instruction }) => {
    const now = { guards: instruction.includes("Do not change these paths"), text: box.peek("guarded") };
    if (last?.guards && now.guards) {
      world.expect(now.text === last.text, "a change to the protected file stayed");
      const best = /Best: (\d+)/.exec(instruction)?.[1];
      world.expect(box.peek("score") === `${best}\n`, `the files are not those of the best, ${best}`);
    }
    last = now;
  };
}

export async function runSoak({ seed, rounds, faults, extension, log }) {
  const random = seeded(seed);
  const world = new World(seeded(seed + 1));
  const box = await createSandbox((request) => world.answer(request), {
    keep: false,
    load: ["-e", extension],
    files: { notes: "One line of notes.\n", score: "0\n", guarded: "0\n", "test/t": "strict\n" },
    extensions: { ...CONTROLS, ...SWALLOW },
    contextWindow: 32_000,
    settings: { compaction: { keepRecentTokens: 300, reserveTokens: 4000 } },
  });
  const models = JSON.parse(box.peek("../agent/models.json"));
  models.providers.scripted.models.find(({ id }) => id === "strong").contextWindow = 1_000_000;
  box.write({ "../agent/models.json": JSON.stringify(models) });
  const failed = () => world.violations.length > 0;
  const waitFor = (probe) => until(() => failed() || probe(), 300);
  const git = commitAll(box);
  box.write({ notes: "Stashed.\n" });
  git("stash");
  const soak = { box, world, random, waitFor, git, usersState: usersState(git), serial: 0, options: 0 };
  box.write({ "../bin/git": gitWithFaults(execFileSync("which", ["git"], { encoding: "utf8" }).trim()) });
  box.env.PATH = `${box.root}/bin:${box.env.PATH}`;
  watchFiles(soak);
  soak.pi = await startPi(box);
  const monitor = setInterval(() => failed() || world.checkAlive(), 250);
  const played = [];
  try {
    world.setGoal("The first goal");
    world.dueIn(0);
    await soak.pi.type(`/loop The first goal ${OPTIONS[0]}`);
    await waitFor(() => world.round > 0);
    for (const name of deal(faults, random)) {
      // A third of the faults land in whatever the last one left behind: a wait, a restart, a restore.
      const ahead = random() < 1 / 3 ? 0 : Math.ceil((random() * 3 * rounds) / faults);
      const target = world.round + ahead;
      await waitFor(() => world.round >= target);
      await sleep(random() * 300);
      if (failed()) break;
      played.push(name);
      log(`${played.length}. round ${world.round}: ${name}`);
      await FAULTS[name](soak);
    }
    const last = Math.max(rounds, world.round + 2);
    await waitFor(() => world.round >= last);
    if (!failed()) world.expect(world.unheard.size === 0, "a user message did not reach the model");
    clearInterval(monitor);
    await soak.pi.kill();
    await sleep(1500);
    world.expect(processesIn(box.project).length === 0, "a process was left behind");
    checkSession(box, world);
    checkGit(soak);
    for (const text of box.model.rejected) world.expect(false, text);
    for (const error of box.errors) world.expect(false, `extension error: ${error}`);
  } catch (error) {
    world.expect(false, error.message);
  } finally {
    clearInterval(monitor);
    if (failed()) log(`The last notices:\n${soak.pi.notices.slice(-4).join("\n")}`);
    await box.close();
  }
  return { rounds: world.round, requests: world.requests, played, violations: world.violations };
}
