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
import { hookCacheWarming, pausesBetweenRounds } from "./cache.ts";
import { registerCommands, take } from "./command/dispatch.ts";
import { startsAnew } from "./command/start.ts";
import { hookInbox } from "./command/stop.ts";
import { hookCost } from "./cost.ts";
import { ENDINGS } from "./endings.ts";
import { forgetStart } from "./git/since-start.ts";
import { hookStretches } from "./git/stretches.ts";
import { GIT_TASKS } from "./git/tasks.ts";
import { WorkingTree } from "./git/working-tree.ts";
import { handoverStep } from "./handover.ts";
import { hookHangs } from "./hangs.ts";
import { Headless, hookHeadless } from "./headless.ts";
import { foldOlderBest } from "./older.ts";
import { own } from "./own.ts";
import { wakeTime } from "./pace.ts";
import { hookAddress } from "./remote/addresses.ts";
import { hookMessages } from "./remote/messages.ts";
import { hookAlarms } from "./report/alarms.ts";
import { CHANGED_TASKS } from "./report/changed.ts";
import { reportEnding } from "./report/ending.ts";
import { hookLog, startNotice, statusNow } from "./report/live.ts";
import { drawNotices } from "./report/notices.ts";
import { drawResults } from "./report/transcript.ts";
import { withHistory } from "./rounds/history.ts";
import { instructionParts } from "./rounds/instruction.ts";
import { judgedRound, openedRound } from "./rounds/judge.ts";
import { emptyLedger, foldLedger } from "./rounds/ledger.ts";
import { NOTES } from "./rounds/notes.ts";
import { readMore } from "./rounds/outcome.ts";
import { fileStep, hookFile, lacksFile } from "./specification.ts";
import { giveBackIfOff, STAND_IN_TASKS } from "./stand-in.ts";
import { recordFor, STORED } from "./stored.ts";
import { dueTask, heldUp, hookTasks, type Task, Tasks } from "./tasks.ts";
import { UNSTICK_TASKS } from "./unstick/ladder.ts";
import { hookUnstick, withoutTalk } from "./unstick/pressure.ts";
import { CheckFiles, hookCheckFiles } from "./verify/check-files.ts";
import { hookCopies } from "./verify/copies.ts";
import { sweepCopies } from "./verify/project-copy.ts";
import { hookReviewer } from "./verify/reviewer.ts";
import { hookUnchecked, VERIFY_TASKS } from "./verify/tasks.ts";
import { hookWindow, isCramped } from "./window.ts";

const TASKS = { ...STAND_IN_TASKS, ...CHANGED_TASKS, ...VERIFY_TASKS, ...GIT_TASKS, ...UNSTICK_TASKS };
type TaskName = keyof typeof TASKS;

/** All work between two rounds, in its order. `next` takes the first task that is due, and then looks again. */
const ORDER = {
  // As soon as a run is over, before anything else can touch the files.
  afterRun: [
    "giveBack",
    "admit",
    "noteIgnored",
    "recover",
    "capture",
    "recount",
    "guardAnswer",
    "noteStart",
    "gather",
    "finalCheck",
    "listChanged",
  ],
  // For a round that is over, whatever comes after it. Then it is judged, and the loop ends or waits.
  afterRound: [
    "resume",
    "countFiles",
    "setAside",
    "bringBack",
    "check",
    "trial",
    "doubts",
    "review",
    "commit",
    "takeBack",
  ],
  // Once the wait is over. Then comes a compaction or a handover, if one is needed.
  afterWait: ["look", "recheck"],
  beforeInstruction: ["begin", "rescue"],
} as const satisfies Record<string, TaskName[]>;

type Ordered = (typeof ORDER)[keyof typeof ORDER][number];

/** This does not compile if a task is missing from the order. */
function tasksOf(names: readonly TaskName[]): [Ordered, Task][] {
  return names.map((name) => [name, TASKS[name]]);
}

function stepAt(stage: Stage, state: State, moment: Moment): Step | undefined {
  if (stage === "afterWait")
    return dueTask(tasksOf(ORDER.afterWait), state, moment) ?? handoverStep(state, moment);
  if (stage === "beforeInstruction") {
    return dueTask(tasksOf(ORDER.beforeInstruction), state, moment) ?? fileStep(state, moment);
  }
  const owed = isOver(state.outcome) ? [...ORDER.afterRun, ...ORDER.afterRound] : ORDER.afterRun;
  const possible = state.found.unguarded ? (["giveBack"] as const) : owed;
  return heldUp(state, moment, ENDINGS) ?? dueTask(tasksOf(possible), state, moment, true);
}

function factsOf(loop: Loop): Partial<Facts> {
  const { ctx, store } = loop;
  const { busy, fault } = own(loop, Tasks);
  return {
    cost: store.current().totals.cost,
    busy: Boolean(busy),
    fault,
    headless: !ctx.hasUI,
    unreachable: own(loop, Headless).unreachable,
    cramped: store.state.failure?.kind === "overflow" && isCramped(loop),
    noFile: lacksFile(store.state.options, ctx.cwd),
  };
}

/** Pi calls handlers in this order, after those of the plain loop. */
const HOOKS = [
  hookAddress,
  hookHeadless, // Before hookHangs, which turns an aborted reply into an error.
  hookWindow, // Before hookHangs, which waits for a summary that has not been cancelled.
  hookHangs,
  hookUnstick,
  hookCost,
  hookCacheWarming,
  hookMessages,
  hookInbox,
  hookTasks,
  hookFile,
  hookCheckFiles,
  hookUnchecked,
  hookCopies,
  hookStretches,
  hookReviewer,
  hookAlarms,
  hookLog,
];

export const FEATURES: Features = {
  format: STORED,
  emptyLog: () => emptyLedger(STORED),
  fold(log, entry, change) {
    foldOlderBest(log, change);
    foldLedger(log, entry, change);
  },
  record: recordFor,

  endings: ENDINGS,
  facts: factsOf,
  step: stepAt,
  pausesBetweenRounds,
  wakeTime: (state, facts) => wakeTime(state, facts, NOTES),
  opened: openedRound,
  read: readMore,
  judged: judgedRound,

  notes: NOTES,
  instruction: instructionParts,
  shape: (messages, log, on) => withHistory(on ? withoutTalk(messages, log.state) : messages, log),
  status: statusNow,
  banner: startNotice,
  report(loop, end) {
    if (!loop.store.state.open) own(loop, WorkingTree).forget();
    if (startsAnew(loop.store.state)) {
      forgetStart(loop.ctx);
      own(loop, CheckFiles).keepOnlyDoubted();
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
    if (reason === "startup") own(loop, Headless).piStarted();
    void sweepCopies();
    await giveBackIfOff(loop);
  });
}
