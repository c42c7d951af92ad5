// What the user and the machine do to a running loop. Each fault takes the soak's shared state.
import { appendFileSync, readdirSync, renameSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { usersState } from "../../test/harness/git.js";
import { HANG, SUMMARY } from "../../test/harness/model.js";
import { print, startPi } from "../../test/harness/pi.js";
import { sleep, until } from "../../test/harness/wait.js";
import { ENDLESS, FLOOR_REQUESTS, PROVIDER_FAULTS, STEP_TIMEOUT } from "./world.js";

const CHECK = `--check 'sleep 0.02; echo SCORE: $(cat score); test -f ../green'`;
/** The loop goes through these in turn. */
export const OPTIONS = [
  `${CHECK} --keep-best --protect guarded`,
  `${CHECK} --keep-best=off --protect off`,
  "--check off",
];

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

async function stopAndStart(soak, stop, start = "/loop") {
  const { world, pi } = soak;
  await heard(soak);
  world.suspend();
  await stop();
  await until(() => pi.status === undefined);
  await pi.idle();
  // A request that left before the stop may still be on the wire.
  await sleep(100);
  world.stopped = true;
  await sleep(soak.random() * 2500);
  world.stopped = false;
  world.dueIn(0);
  await pi.type(start);
}

/** Stands in for git in the loop's own calls, which are those that turn hooks off. */
export const gitWithFaults = (git) => `#!/bin/sh
case "$*" in *core.hooksPath*)
  if [ -f "$HOME/git-fails" ]; then echo "fatal: unable to write" >&2; exit 128; fi
  if [ -f "$HOME/git-kills" ]; then
    echo >> "$HOME/git-calls"
    if [ $(wc -l < "$HOME/git-calls") -ge $(cat "$HOME/git-kills") ]; then rm "$HOME/git-kills"; ${git} "$@"; kill -9 $PPID; exit; fi
  fi
esac
exec ${git} "$@"
`;

async function guarded(soak) {
  await heard(soak);
  soak.options = 0;
  await soak.pi.type(`/loop ${OPTIONS[0]}`);
  await settledDown(soak);
}

/** No round may start until `mend` has been called. */
async function guardOutage(soak, damage) {
  const { world, pi } = soak;
  await guarded(soak);
  const mend = damage();
  await pi.shows(/waiting for you/);
  world.suspend();
  world.stopped = true;
  await sleep(soak.random() * 3000);
  world.stopped = false;
  mend();
  world.dueIn(5);
  await settledDown(soak);
}

/** The model weakens a test, and `end` comes while the user's version is in its place. */
async function duringSwap(soak, end) {
  const { world, box } = soak;
  const check = "test -f ../weakened && { grep -q weakened test/t || { touch ../swapped; sleep 600; }; }";
  const swapped = () => until(() => box.peek("../swapped") === "", 120);
  await heard(soak);
  soak.options = 1;
  await soak.pi.type(`/loop --keep-best=off --protect off --until-done --check '${check}'`);
  await settledDown(soak);
  world.weakens = true;
  await swapped();
  world.suspend();
  world.weakens = false;
  rmSync(join(box.root, "swapped"));
  await end();
  await swapped();
  await soak.pi.type(`/loop --until-done=off ${OPTIONS[1]}`);
  world.expect(box.peek("test/t") === "weakened\n", "the model's version of a test was not put back");
  world.dueIn(0);
  await settledDown(soak);
  box.write({ "test/t": "strict\n" });
  for (const name of ["swapped", "weakened"]) rmSync(join(box.root, name));
  // Whoever that edit is taken for, a start on a new goal takes it for the user's test.
  const goal = `Goal ${++soak.serial}: begin anew.`;
  world.goals.push(goal);
  world.goalDueBy = Infinity;
  await stopAndStart(soak, () => soak.pi.type("/loop-off"), `/loop ${goal} ${OPTIONS[1]}`);
}

/** The context grows until the loop compacts it. With `end`, that comes while the summary is being written. */
async function earlyCompaction(soak, end) {
  const { world } = soak;
  let summaries = 0;
  await soak.pi.ask("set_model", { provider: "scripted", modelId: "strong" });
  world.smallRequests = FLOOR_REQUESTS;
  world.swollen = () => (++summaries === 1 && end ? HANG : SUMMARY);
  await soak.waitFor(() => summaries > 0);
  await end?.();
  await settledDown(soak);
  world.swollen = undefined;
  await settledDown(soak);
  await soak.pi.ask("set_model", { provider: "scripted", modelId: "worker" });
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
  async "kill -9 between two git steps"(soak) {
    const { box, pi } = soak;
    await guarded(soak);
    pi.child.killed = true;
    box.write({ "../git-calls": "", "../git-kills": `${1 + Math.floor(soak.random() * 60)}` });
    await pi.exit;
    await crash(soak);
    await settledDown(soak);
  },
  "git fails": (soak) =>
    guardOutage(soak, () => {
      soak.box.write({ "../git-fails": "" });
      return () => rmSync(join(soak.box.root, "git-fails"));
    }),
  /** Every snapshot writes this file, and writing to /dev/full fails as a full disk does. */
  "a full disk": (soak) =>
    guardOutage(soak, () => {
      const folder = join(soak.box.project, ".git/pi-loop");
      const file = join(folder, readdirSync(folder)[0], "ignored");
      const fill = setInterval(() => {
        symlinkSync("/dev/full", `${folder}/full`);
        renameSync(`${folder}/full`, file);
      }, 100);
      return () => {
        clearInterval(fill);
        rmSync(file);
      };
    }),
  async reload(soak) {
    const { errors } = soak.box;
    await heard(soak);
    // If the Esc falls between two rounds, the next may begin, and Pi then refuses to reload.
    const wasRefused = () => errors.at(-1)?.endsWith("before reloading.") && errors.pop();
    do {
      await esc(soak);
      soak.world.dueIn(1.5);
      await soak.pi.type("/do-reload");
    } while (wasRefused());
  },
  "kill -9 during a swap": (soak) =>
    duringSwap(soak, async () => {
      await crash(soak);
      soak.world.suspend();
    }),
  "a reload during a swap": (soak) => duringSwap(soak, () => soak.pi.type("/do-reload")),
  "an early compaction": (soak) => earlyCompaction(soak),
  "kill -9 during an early compaction": (soak) => earlyCompaction(soak, () => crash(soak)),
  "kill -9": (soak) => crash(soak),
  "torn last line": (soak) =>
    crash(soak, (file) =>
      appendFileSync(file, '{"type":"custom","customType":"pi-loop-state","data":{"phase":"of'),
    ),
  "stop now and start": (soak) => stopAndStart(soak, () => soak.pi.type("/loop-off-now")),
  "stop and start": (soak) => stopAndStart(soak, () => soak.pi.type("/loop-off")),
  "a stop from a Pi on another session": (soak) =>
    stopAndStart(soak, async () => {
      const { code, stderr } = await print(soak.box, soak.random() < 0.5 ? "/loop-off" : "/loop-off-now");
      soak.world.expect(
        code === 0 && /loop in process \d+ stops/.test(stderr),
        `a stop was missed: ${stderr}`,
      );
    }),
  async "a message between rounds, under a limit"(soak) {
    const { world, pi } = soak;
    await heard(soak);
    world.suspend();
    await pi.type("/loop --delay 1h");
    await pi.shows(/↻ 3\d{3}s/);
    const spent = Number(/^Cost +\$([\d.]+)/m.exec(await pi.command("/loop status"))[1]);
    await pi.type(`/loop-tell ${ENDLESS}`);
    await until(() => world.endless > 2);
    await pi.type(`/loop --max-cost ${(spent + world.endless / 10 + 1).toFixed(2)}`);
    await stopAndStart(soak, async () => {}, "/loop --delay off --max-cost off");
    world.endless = 0;
  },
  async "a stream that is dead behind keep-alives"(soak) {
    await soak.pi.type(`/loop --step-timeout ${STEP_TIMEOUT}`);
    await providerFault(soak, "dead");
    await settledDown(soak);
    await soak.pi.type("/loop --step-timeout off");
  },
  async "swallowed input"(soak) {
    // Only an Esc during a run begins the wait that the input then ends.
    await providerFault(soak, "stall");
    await esc(soak);
    await say(soak, "swallowed", "steer");
    // Another fault might wake the loop, and so do the watchdog's work.
    await settledDown(soak);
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
