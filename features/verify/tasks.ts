// The work between rounds that verifies, and when each piece is due.
import { Loop, type Moment, type State } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import { endsWhenMet, keepsBest } from "../options/table.ts";
import { progressOf } from "../rounds/progress.ts";
import { type Patch, patched } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { aroundToolCalls } from "../util/tool-calls.ts";
import { measure, measureBestAgain } from "./check.ts";
import { claimHolds, wouldEnd } from "./claims.ts";
import { findDoubts } from "./doubts.ts";
import { gather } from "./gather.ts";
import { needsReview, Reviewer } from "./reviewer.ts";
import { Trials } from "./trial.ts";
import { isWatching } from "./watch.ts";

/** Whether the check has to run although no round has just ended. */
function isStale(state: State, moment: Moment): boolean {
  const { options, checked, outcome } = state;
  if (!options.check) return false;
  // Half a round's work is never checked before it is guarded and ranked, and else only after an outage.
  if (outcome?.tools && (progressOf(state).pending || !(state.failure || state.remeasure))) return false;
  if (!checked || state.remeasure || isWatching(state)) return true;
  return moment.wakesAt > checked.at && moment.now - Math.max(checked.at, state.restAt) > checked.ms;
}

/** A take-back leaves ignored files as the round made them, so the files may no longer score what the best did. */
function needsFinalCheck(state: State, { ending, skipSlowWork, answering }: Moment): boolean {
  const { options, best, outcome, finalCheckDone, takenBackSinceBest, remeasure } = state;
  const allowed = ending && ending !== "paused" && !skipSlowWork && !answering && !outcome && !finalCheckDone;
  return Boolean(allowed && keepsBest(options) && best && (takenBackSinceBest || remeasure));
}

/** Makes a task of a run of the check. It may write files even if it is cut off, so its start is noted at once. */
function checking(
  run: (loop: Loop, state: State, signal: AbortSignal) => Promise<Patch>,
): Pick<Task, "doing" | "run"> {
  return {
    doing: "checking…",
    async run(loop, state, { signal, epoch }) {
      const { moves } = service(loop, ChangeRecord);
      loop.store.update((later) => ({ ...later, checkIn: epoch, checkIsOver: false }));
      moves?.beginTrace();
      try {
        return { ...(await run(loop, state, signal)), checkIsOver: true };
      } finally {
        moves?.endTrace();
      }
    },
  };
}

export const VERIFY_TASKS = {
  swapBack: {
    due: (_state, { leftSwapped }) => leftSwapped,
    run: async (loop) => service(loop, Trials).putBack(),
  },
  gather: {
    due: ({ options, gathered, following }, { skipSlowWork }) =>
      (options.check || endsWhenMet(options)) && !(gathered && following) && !skipSlowWork,
    run: gather,
  },
  check: {
    due: ({ options, found }, { skipSlowWork }) =>
      options.check && found.passed === undefined && !skipSlowWork,
    ...checking(measure),
  },
  doubts: {
    due: (state) => wouldEnd(state) && state.found.doubted === undefined,
    async run(loop, state) {
      const doubts = await findDoubts(loop, state, (state.found.tried && state.trial) || undefined);
      return { ...doubts, found: { doubted: doubts.doubtCount > 0 } };
    },
  },
  review: {
    due: needsReview,
    doing: "reviewing…",
    run: (loop, state, { signal }) => service(loop, Reviewer).review(state, signal),
  },
  finalCheck: { due: needsFinalCheck, ...checking(measureBestAgain) },
  recheck: { due: isStale, ...checking(measure) },
} satisfies Record<string, Task>;

/** Once a tool has run, the last result may be an old one. A claim that rests on it needs another. */
export function hookUnchecked(loop: Loop): void {
  const { store, driver } = loop;
  const outdated = (state: State): State => {
    if (driver.mode.is === "round") return { ...state, unchecked: state.unchecked || "round" };
    const found = claimHolds(state)
      ? { passed: undefined, tried: undefined, doubted: undefined, fate: undefined }
      : {};
    return patched(state, { unchecked: "answer", found });
  };
  const begin = (): void => {
    if (!driver.on || !store.state.options.check) return;
    store.update(outdated);
    store.save();
  };
  aroundToolCalls(loop, { begin });
}
