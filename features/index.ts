// The package's entry: it lists the features and the order of their work, and starts the plain loop with them.
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  type Facts,
  type Features,
  isOver,
  Loop,
  type Moment,
  type Stage,
  start,
  type State,
  type Step,
} from "../index.ts";
import { ChangeRecord } from "./changes/record.ts";
import { registerCommands, take } from "./command/dispatch.ts";
import { hookInbox } from "./command/stop.ts";
import { foldOlderBest } from "./git/older.ts";
import { hookStretches } from "./git/stretches.ts";
import { GIT_TASKS } from "./git/tasks.ts";
import { WorkingTree } from "./git/working-tree.ts";
import { hookCost } from "./limits/cost.ts";
import { ENDINGS } from "./limits/endings.ts";
import { hookHangs } from "./limits/hangs.ts";
import { limitCuts } from "./limits/limits.ts";
import { hookMemory, withMemory } from "./policy/after-summary.ts";
import { hookCacheWarming, pausesBetweenRounds } from "./policy/cache.ts";
import { CHANGES_TASKS } from "./policy/changes.ts";
import { COMPACTION_TASKS, compactionPays, hookCompaction } from "./policy/compaction.ts";
import { handoverStep } from "./policy/handover.ts";
import { HINTS } from "./policy/hints.ts";
import { withHistory } from "./policy/history.ts";
import { instructionParts } from "./policy/instruction.ts";
import { judgedRound, openedRound } from "./policy/judge.ts";
import { readMore } from "./policy/outcome.ts";
import { wakeTime } from "./policy/pace.ts";
import { recordFor, STORED } from "./policy/stored.ts";
import { startsAnew } from "./policy/turn-on.ts";
import { hookAddress } from "./remote/addresses.ts";
import { hookMessages } from "./remote/messages.ts";
import { hookAlarms } from "./report/alarms.ts";
import { reportEnding } from "./report/ending.ts";
import { hookLog, startNotice, statusNow } from "./report/live.ts";
import { hookPanel } from "./report/panel.ts";
import { drawResults } from "./report/transcript.ts";
import { emptyLedger, foldLedger } from "./rounds/ledger.ts";
import { Headless, hookHeadless } from "./runtime/headless.ts";
import { drawNotices } from "./runtime/notices.ts";
import { fileStep, hookFile, lacksFile } from "./runtime/specification.ts";
import { dueTask, heldUp, hookTasks, type Task, Tasks } from "./runtime/tasks.ts";
import { hookWindow, Summaries } from "./runtime/window.ts";
import { BORROWED_MODEL_TASKS, giveBackIfOff } from "./unstick/borrowed-model.ts";
import { UNSTICK_TASKS } from "./unstick/escalation.ts";
import { hookRepeatedCalls, hookUnstick, withoutToollessReplies } from "./unstick/requests.ts";
import { service } from "./util/service.ts";
import { hookFollowers } from "./verify/gather.ts";
import { Originals } from "./verify/originals.ts";
import { hookRepeatedWrites } from "./verify/repeated-writes.ts";
import { hookReviewer } from "./verify/reviewer.ts";
import { hookSwaps } from "./verify/swap.ts";
import { hookUnchecked, VERIFY_TASKS } from "./verify/tasks.ts";
import { Trials } from "./verify/trial.ts";

const TASKS = {
  ...BORROWED_MODEL_TASKS,
  ...CHANGES_TASKS,
  ...COMPACTION_TASKS,
  ...VERIFY_TASKS,
  ...GIT_TASKS,
  ...UNSTICK_TASKS,
};
type TaskName = keyof typeof TASKS;

/** All work between two rounds, in its order. `next` takes the first task that is due, and then looks again. */
const ORDER = {
  // As soon as a run is over, before anything else can touch the files.
  afterRun: [
    "giveBack",
    "swapBack",
    "admit",
    "firstLook",
    "noteIgnored",
    "recover",
    "afterCheck",
    "guardAnswer",
    "capture",
    "gather",
    "finalCheck",
    "listChanges",
  ],
  // For a round that is over, whatever comes after it. Then it is judged, and the loop ends or waits.
  afterRound: [
    "resume",
    "countFiles",
    "setAside",
    "bringBack",
    "check",
    "doubts",
    "review",
    "commit",
    "takeBack",
  ],
  // Once the wait is over. Then comes a handover, or the cure for an overflow, if one is needed.
  afterWait: ["look", "compareWithBest", "recheck", "compactEarly"],
  beforeInstruction: ["begin", "rescue"],
} as const satisfies Record<string, TaskName[]>;

type Ordered = (typeof ORDER)[keyof typeof ORDER][number];

/** The tasks with these names. This does not compile if a task is missing from ORDER. */
function tasksOf(names: readonly TaskName[]): [Ordered, Task][] {
  return names.map((name) => [name, TASKS[name]]);
}

function stepAt(stage: Stage, state: State, moment: Moment): Step | undefined {
  if (stage === "afterWait")
    return dueTask(tasksOf(ORDER.afterWait), state, moment) ?? handoverStep(state, moment);
  if (stage === "beforeInstruction") {
    return dueTask(tasksOf(ORDER.beforeInstruction), state, moment) ?? fileStep(state, moment);
  }
  const all = isOver(state.outcome) ? [...ORDER.afterRun, ...ORDER.afterRound] : ORDER.afterRun;
  const possible = state.found.unguarded ? (["giveBack"] as const) : all;
  return heldUp(state, moment, ENDINGS) ?? dueTask(tasksOf(possible), state, moment, true);
}

function factsOf(loop: Loop): Partial<Facts> {
  const { ctx, store } = loop;
  const { busy, fault } = service(loop, Tasks);
  const [now, { totals }] = [Date.now(), store.current()];
  return {
    now,
    totals,
    cuts: limitCuts(store.state, { now, totals }),
    busy: Boolean(busy),
    fault,
    headless: !ctx.hasUI,
    unreachable: service(loop, Headless).unreachable,
    uselessSummary: store.state.failure?.kind === "overflow" && service(loop, Summaries).areUseless,
    compactionPays: compactionPays(loop),
    leftSwapped: service(loop, Trials).leftSwapped,
    noFile: lacksFile(store.state.options, ctx.cwd),
  };
}

/** Pi calls handlers in this order, after those of the plain loop. */
const HOOKS = [
  hookAddress,
  hookUnstick, // Before all hooks that read a reply, since it may mark one as aborted.
  hookHeadless, // Before hookHangs, which turns an aborted reply into an error.
  hookWindow, // Before hookHangs, which waits for a summary that has not been cancelled.
  hookHangs,
  hookRepeatedCalls, // After hookHangs, which counts the call.
  hookCost,
  hookCacheWarming,
  hookCompaction,
  hookMemory,
  hookMessages,
  hookInbox,
  hookTasks,
  hookFile,
  hookSwaps,
  hookFollowers,
  hookUnchecked,
  hookRepeatedWrites,
  hookStretches,
  hookReviewer,
  hookAlarms,
  hookLog,
  hookPanel,
];

export const FEATURES: Features = {
  format: STORED,
  moreLog: () => emptyLedger(STORED),
  fold(log, entry, change) {
    foldOlderBest(log, change);
    foldLedger(log, entry, change);
  },
  record: recordFor,

  endings: ENDINGS,
  facts: factsOf,
  step: stepAt,
  pausesBetweenRounds,
  wakeTime: (state, facts) => wakeTime(state, facts, HINTS),
  opened: openedRound,
  read: readMore,
  judged: judgedRound,

  hints: HINTS,
  instruction: instructionParts,
  shape: (messages, log, on) =>
    withHistory(on ? withMemory(withoutToollessReplies(messages, log.state), log) : messages, log),
  status: statusNow,
  banner: startNotice,
  report(loop, end) {
    if (!loop.store.state.open) service(loop, WorkingTree).forget();
    if (startsAnew(loop.store.state)) {
      service(loop, ChangeRecord).forget();
      service(loop, Originals).keepOnlyDoubted();
    }
    reportEnding(loop, end);
  },

  take,
  hooks(loop) {
    for (const hook of HOOKS) hook(loop);
  },
};

export default function piLoopPackage(pi: Pi.ExtensionAPI): void {
  const open = start(pi, FEATURES);
  if (!open) return;
  registerCommands(pi, open);
  drawResults(pi);
  drawNotices(pi);
  pi.on("session_start", async ({ reason }, ctx) => {
    const loop = await open(ctx);
    if (reason === "startup") service(loop, Headless).piStarted();
    await giveBackIfOff(loop);
  });
}
