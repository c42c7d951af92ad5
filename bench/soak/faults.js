// What the user and the machine do to a running loop. Each fault takes the soak's shared state.
import { appendFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { usersState } from "../../test/harness/git.js";
import { startPi } from "../../test/harness/pi.js";
import { sleep, until } from "../../test/harness/wait.js";
import { PROVIDER_FAULTS } from "./world.js";

const CHECK = `--check 'sleep 0.02; echo SCORE: $(cat score); test -f ../green'`;
/** The loop goes through these in turn. */
export const OPTIONS = [`${CHECK} --keep-best`, `${CHECK} --keep-best=off`, "--check off"];

/** A message that the user takes back with Esc or loses in a crash is not the loop's to deliver. */
function heard({ world }) {
  return until(() => world.unheard.size === 0 || world.violations.length > 0, 90).catch(() =>
    world.expect(false, "a user message did not reach the model"),
  );
}

/** Pi refuses a prompt during a compaction in RPC mode; the terminal UI would queue it. */
function say({ pi }, message, streamingBehavior) {
  return until(async () => (await pi.send("prompt", { message, streamingBehavior })).success);
}

function settledDown({ world, waitFor }) {
  const target = world.round + 2;
  return waitFor(() => world.round >= target && world.unheard.size === 0);
}

async function crash(soak, damage) {
  await heard(soak);
  soak.world.suspend();
  await soak.pi.kill();
  damage?.(soak.box.sessionFiles()[0]);
  await sleep(50);
  soak.pi = await startPi(soak.box, "--continue");
  soak.world.dueIn(1.5);
}

async function esc(soak) {
  soak.world.dueIn(1);
  await soak.pi.esc();
}

async function providerFault(soak, name) {
  const { world } = soak;
  // An overflow with nothing to compact, or straight after a compaction, rightly stops the loop.
  if (name.startsWith("overflow"))
    await soak.waitFor(() => world.roundsSinceCompaction >= 6 && !world.errorsInARow);
  world.fault = name;
  await soak.waitFor(() => !world.fault);
  if (name.startsWith("overflow")) await soak.waitFor(() => world.roundsSinceCompaction < 6);
}

async function stopAndStart(soak, command) {
  const { world, pi } = soak;
  await heard(soak);
  world.suspend();
  await pi.type(command);
  await until(() => pi.status === undefined);
  await pi.idle();
  // A request that left before the stop may still be on the wire.
  await sleep(100);
  world.stopped = true;
  await sleep(soak.random() * 2500);
  world.stopped = false;
  world.dueIn(0);
  await pi.type("/loop");
}

export const FAULTS = {
  ...Object.fromEntries(
    Object.keys(PROVIDER_FAULTS).map((name) => [name, (soak) => providerFault(soak, name)]),
  ),
  Esc: esc,
  async "user message"(soak) {
    const message = `Message ${++soak.serial} from the user.`;
    soak.world.unheard.add(message);
    await say(soak, message, soak.random() < 0.5 ? "steer" : "followUp");
  },
  async "goal change"(soak) {
    const goal = `Goal ${++soak.serial}: it's "${"long ".repeat(soak.random() < 0.3 ? 200 : 0)}work".`;
    soak.world.setGoal(goal);
    await soak.pi.type(`/loop ${goal}`);
  },
  async "other options"(soak) {
    soak.options = (soak.options + 1) % OPTIONS.length;
    await soak.pi.type(`/loop ${OPTIONS[soak.options]}`);
  },
  async "a blocked model"(soak) {
    const { world } = soak;
    await settledDown(soak);
    world.blocked = 0;
    await soak.waitFor(() => world.blocked >= 4);
    world.blocked = undefined;
    await settledDown(soak);
  },
  async "a green spell under --watch"(soak) {
    const { world, box } = soak;
    await heard(soak);
    world.suspend();
    box.write({ "../green": "" });
    await soak.pi.type(`/loop ${CHECK} --watch --delay 0.2`);
    await soak.pi.shows(/watching/);
    await soak.pi.idle();
    world.watching = true;
    if (soak.random() < 0.5) await crash(soak);
    world.suspend();
    await sleep(3000);
    world.watching = false;
    world.dueIn(0.2);
    rmSync(join(box.root, "green"));
    await settledDown(soak);
    await soak.pi.type(`/loop --watch=off --delay off ${OPTIONS[soak.options]}`);
  },
  "the user stages a file"(soak) {
    const { box, git, world } = soak;
    world.expect(usersState(git) === soak.usersState, "HEAD, the index or the stash changed");
    box.write({ staged: `Edit ${++soak.serial}\n` });
    git("add", "staged");
    soak.usersState = usersState(git);
  },
  async reload(soak) {
    await heard(soak);
    await esc(soak);
    soak.world.dueIn(1.5);
    await soak.pi.type("/do-reload");
  },
  "kill -9": (soak) => crash(soak),
  "torn last line": (soak) =>
    crash(soak, (file) =>
      appendFileSync(file, '{"type":"custom","customType":"pi-loop-state","data":{"phase":"of'),
    ),
  "stop now and start": (soak) => stopAndStart(soak, "/loop-off-now"),
  "stop and start": (soak) => stopAndStart(soak, "/loop-off"),
  async "swallowed input"(soak) {
    await esc(soak);
    await say(soak, "swallowed", "steer");
  },
  /** A round that outlasts a watchdog period, which must not start a second one. */
  async "long round"(soak) {
    await providerFault(soak, "stall");
    soak.world.dueIn(16);
    await sleep(16_000);
    await esc(soak);
  },
};

/** These cost a watchdog period each, so they are dealt less often. */
export const SLOW = ["swallowed input", "long round"];
