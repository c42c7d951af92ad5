// The work between rounds that verifies, and when each piece is due.
import { resolve } from "node:path";
import { Loop, type Moment, realPath, type State } from "../../index.ts";
import { diffSoFar } from "../git/chain.ts";
import { ignoredSinceStart } from "../git/ignored.ts";
import { WorkingTree } from "../git/working-tree.ts";
import { endsWhenMet, keepsBest } from "../options/table.ts";
import { progressOf } from "../rounds/progress.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { isGone } from "../runtime/headless.ts";
import type { Task } from "../runtime/tasks.ts";
import { isInside } from "../util/files.ts";
import { service } from "../util/service.ts";
import { aroundToolCalls } from "../util/tool-calls.ts";
import { CheckFiles } from "./check-files.ts";
import { measure, measureBestAgain } from "./check.ts";
import { claimHolds, wouldEnd } from "./claims.ts";
import { findDoubts } from "./doubts.ts";
import { specifications } from "./lists.ts";
import { needsReview, Reviewer } from "./reviewer.ts";
import { tryOriginals } from "./trial.ts";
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

/** What a round's check changes is the round's. It may write files even if it is cut off, so its start is noted at once. */
async function asRoundsWork(loop: Loop, epoch: number, run: () => Promise<Patch>): Promise<Patch> {
  const files = service(loop, CheckFiles);
  loop.store.update((later) => ({ ...later, checkIn: epoch, checkIsOver: false }));
  await files.workBegins(true);
  try {
    return { ...(await service(loop, WorkingTree).traced(run)), checkIsOver: true };
  } finally {
    if (!isGone(loop)) await files.workEnds();
  }
}

/** For the reviewer: the specifications that git does not ignore, and the changes. */
async function evidenceFor(loop: Loop, state: State): Promise<string[]> {
  const { ctx } = loop;
  const files = specifications(state, ctx.cwd).map((file) => ({
    ...file,
    path: realPath(resolve(ctx.cwd, file.name)),
  }));
  const paths = files.map(({ path }) => path).filter((path) => isInside(ctx.cwd, path));
  const hidden = await ignoredSinceStart(ctx, state, paths).catch(() => paths);
  const sections = files.map(
    ({ name, path, text }) =>
      `## Specification: ${name}\n${hidden.includes(path) ? "(private, and so left out)" : text}`,
  );
  const diff = await diffSoFar(loop);
  return diff ? [...sections, diff] : sections;
}

export const VERIFY_TASKS = {
  gather: {
    due: ({ options, gathered }, { skipSlowWork }) =>
      (options.check || endsWhenMet(options)) && !gathered && !skipSlowWork,
    run: (loop, state) => service(loop, CheckFiles).gather(state),
  },
  check: {
    due: ({ options, found }, { skipSlowWork }) =>
      options.check && found.passed === undefined && !skipSlowWork,
    doing: "checking…",
    run: (loop, state, { signal, epoch }) => asRoundsWork(loop, epoch, () => measure(loop, state, signal)),
  },
  trial: {
    due: (state, { skipSlowWork }) =>
      wouldEnd(state) && Object.keys(state.tampered).length > 0 && !state.found.trial && !skipSlowWork,
    doing: "checking as it was…",
    run: (loop, _state, { signal, epoch }) =>
      asRoundsWork(loop, epoch, async () => ({ found: { trial: await tryOriginals(loop, signal) } })),
  },
  doubts: {
    due: (state) => wouldEnd(state) && state.found.doubted === undefined,
    async run(loop, { found }) {
      service(loop, CheckFiles).look(false);
      const doubts = await findDoubts(loop, loop.store.state, found.trial);
      return { ...doubts, found: { doubted: doubts.doubtCount > 0 } };
    },
  },
  review: {
    due: needsReview,
    doing: "reviewing…",
    run: (loop, state, { signal }) =>
      service(loop, Reviewer).review(state, () => evidenceFor(loop, state), signal),
  },
  finalCheck: {
    due: needsFinalCheck,
    doing: "checking…",
    run: (loop, state, { signal }) => measureBestAgain(loop, state, signal),
  },
  recheck: {
    due: isStale,
    doing: "checking…",
    async run(loop, state, { signal, epoch }) {
      loop.store.update((later) => ({ ...later, checkIn: epoch }));
      const patch = await measure(loop, state, signal);
      service(loop, CheckFiles).look(false);
      return patch;
    },
  },
} satisfies Record<string, Task>;

/** Once a tool has run, the last result may be an old one. A claim that rests on it needs another. */
export function hookUnchecked(loop: Loop): void {
  const { store, driver } = loop;
  const outdated = (state: State): State => {
    if (driver.mode.is === "round") return { ...state, unchecked: state.unchecked || "round" };
    const found = claimHolds(state)
      ? { passed: undefined, trial: undefined, doubted: undefined, fate: undefined }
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
