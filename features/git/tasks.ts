// The work between rounds on the files, and when each piece is due.
import { isOver, type Moment, type State } from "../../index.ts";
import { countsFiles, hasGuards, keepsBest, takesCheckpoints } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { rivalLoop } from "./admit.ts";
import { GuardedFiles } from "./guards.ts";
import { ignoreRules } from "./ignored.ts";
import { Repository } from "./repository.ts";
import { goesBack } from "./state.ts";
import { WorkingTree } from "./working-tree.ts";

/** Whether the round's work has to be set aside, so that the best version can be measured anew. */
function isInTheWay({ options, remeasure, tree, found }: State, { skipSlowWork }: Moment): boolean {
  const unranked = found.files && found.passed === undefined && !found.takenBack;
  return Boolean(options["keep-best"] && remeasure && tree && unranked && !skipSlowWork);
}

/** Makes a task of some work on the files. `fact` is stored once the work has been tried, even in vain. */
function onFiles(
  work: (files: GuardedFiles) => Promise<unknown>,
  fact?: (epoch: number) => Patch,
): Task["run"] {
  return async (loop, state, { epoch }) => ({
    ...(await service(loop, WorkingTree).perform(state, work)),
    ...fact?.(epoch),
  });
}

/** Records that the round's latest snapshot shows the files as they are in this epoch. */
const seen = (epoch: number): Patch => ({ seenIn: epoch, checkIn: 0, asideIn: 0 });

/** Whether this process has run the round's check since the last snapshot, and that run is over. */
function hasBeenChecked({ checkIn, checkIsOver }: State, { since, epoch }: Moment): boolean {
  return checkIn >= Math.max(since, 1) && (checkIsOver || checkIn !== epoch);
}

/**
 * Whether to find out which files a round changes. A round that repeats its calls may still get work done, so that is
 * needed before the loop slows down.
 */
function looksAtFiles({ options, idle, toolless, needs }: State): boolean {
  return countsFiles(options) || (idle > 0 && toolless === 0 && !needs);
}

export const GIT_TASKS = {
  noteIgnored: {
    due: ({ options, ignoredAtStart }) =>
      (takesCheckpoints(options) || options.review) && ignoredAtStart === null,
    async run({ ctx }, { options }): Promise<Patch> {
      const rules = Repository.open(ctx).then(ignoreRules);
      return { ignoredAtStart: await (hasGuards(options) ? rules : rules.catch(() => "")) };
    },
  },
  admit: {
    due: ({ admittedIn }, { since, ending }) => admittedIn < since && !ending,
    run({ ctx }, { options, owner }, { epoch }) {
      const rival = rivalLoop(ctx, options, owner.since);
      return rival ? Promise.reject(new Error(rival)) : Promise.resolve({ admittedIn: epoch });
    },
  },
  guardAnswer: {
    due: ({ beforeAnswer }) => beforeAnswer,
    run: onFiles(
      (files) => files.guardAnswer(),
      () => ({ beforeAnswer: "" }),
    ),
  },
  recover: {
    due: ({ options, firstCommit, bestCommit, recoveredIn }, { since }) =>
      takesCheckpoints(options) && (firstCommit || bestCommit) && recoveredIn < since,
    run: onFiles(
      (files) => files.recover(),
      (epoch) => ({ recoveredIn: epoch }),
    ),
  },
  capture: {
    due: ({ outcome, tree }) => outcome && tree && !tree.end,
    run: onFiles((files) => files.capture(), seen),
  },
  recount: {
    due: (state, moment) =>
      isOver(state.outcome) && state.tree && !state.found.aside && hasBeenChecked(state, moment),
    run: onFiles((files) => files.recount(), seen),
  },
  resume: {
    due: ({ tree, seenIn, found: { aside, committed, passed } }, { epoch }) =>
      tree && !aside && !committed && passed === undefined && seenIn !== epoch,
    run: onFiles((files) => files.resume(true), seen),
  },
  countFiles: {
    due: (state, { skipSlowWork }) =>
      state.found.files === undefined &&
      (state.tree || (looksAtFiles(state) && !skipSlowWork && !state.found.counted)),
    async run(loop, state) {
      const patch = await service(loop, WorkingTree).countFiles(state);
      return { ...patch, found: { ...patch.found, counted: true } };
    },
  },
  setAside: {
    due: (state, moment) => isInTheWay(state, moment) && state.asideIn !== moment.epoch,
    run: onFiles(
      (files) => files.turnTo("start"),
      (epoch) => ({ asideIn: epoch }),
    ),
  },
  bringBack: {
    due: (state, moment) => state.found.aside && !isInTheWay(state, moment),
    run: onFiles((files) => files.turnTo("end"), seen),
  },
  commit: { due: ({ tree, found }) => tree && !found.committed, run: onFiles((files) => files.commit()) },
  takeBack: {
    due: (state) => goesBack(state) && !state.found.takenBack,
    run: onFiles((files) => files.takeBack()),
  },
  look: {
    due: ({ options, lookedIn }, { epoch }) => keepsBest(options) && lookedIn !== epoch,
    run: onFiles(
      (files) => files.look(),
      (epoch) => ({ lookedIn: epoch }),
    ),
  },
  begin: {
    due: (state, { epoch }) =>
      (state.tree || looksAtFiles(state)) && (state.begunIn !== epoch || state.checkIn),
    run: async (loop, state, { epoch }) => ({
      ...(await service(loop, WorkingTree).begin(state)),
      begunIn: epoch,
      checkIn: 0,
    }),
  },
} satisfies Record<string, Task>;
