// The work between rounds that verifies, and when each piece is due.
import type { Moment, State } from "../../index.ts";
import { diffSoFar } from "../git/chain.ts";
import { own } from "../own.ts";
import { progressOf } from "../rounds/progress.ts";
import type { Task } from "../tasks.ts";
import { measure } from "./check.ts";
import { claimHolds } from "./claims.ts";
import { countBoxes } from "./lists.ts";
import { needsReview, Reviewer } from "./reviewer.ts";
import { compareScripts, scriptHashes } from "./scripts.ts";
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

/** The check may write files even if it is cut off, so its start is noted at once. */
const runTheCheck: Task["run"] = (loop, state, { signal, calm }) => {
  loop.store.update((later) => ({ ...later, checkIn: calm }));
  return measure(loop, state, signal);
};

export const VERIFY_TASKS = {
  compareScripts: {
    due: ({ outcome, scripts, found }) =>
      outcome && Object.keys(scripts).length > 0 && !found.scriptsCompared,
    run: compareScripts,
  },
  check: {
    due: ({ options, found }, { hurried }) => options.check && found.passed === undefined && !hurried,
    doing: "checking…",
    run: runTheCheck,
  },
  boxes: { due: (state) => claimHolds(state) && state.found.openBoxes === undefined, run: countBoxes },
  review: {
    due: needsReview,
    doing: "reviewing…",
    run: (loop, state, { signal }) => own(loop, Reviewer).review(state, () => diffSoFar(loop), signal),
  },
  recheck: { due: isStale, doing: "checking…", run: runTheCheck },
  hashScripts: {
    due: ({ options, scripts, hashedIn }, { calm }) =>
      (options.check || Object.keys(scripts).length > 0) && hashedIn !== calm,
    run: async ({ ctx }, { options }, { calm }) => ({
      scripts: scriptHashes(options, ctx.cwd),
      hashedIn: calm,
    }),
  },
} satisfies Record<string, Task>;
