// The work between rounds on the files, and when each piece is due.
import { isOver, type Moment, type State } from "../../index.ts";
import { checkpoints, countsFiles, guards, keepsBest } from "../command/options.ts";
import { own } from "../own.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../tasks.ts";
import { rivalLoop } from "./admit.ts";
import { GuardedFiles } from "./guards.ts";
import { ignoreRules } from "./ignored.ts";
import { Repository } from "./repository.ts";
import { goesBack } from "./state.ts";
import { WorkingTree } from "./working-tree.ts";

/** The best has to be measured anew, and the round's work is in the way. */
function isInTheWay({ options, remeasure, tree, found }: State, { hurried }: Moment): boolean {
  const unranked = found.files && found.passed === undefined && !found.takenBack;
  return Boolean(options["keep-best"] && remeasure && tree && unranked && !hurried);
}

/** A task's work, on the files, and the fact that stands once it has been tried. */
function onFiles(
  work: (files: GuardedFiles) => Promise<unknown>,
  fact?: (calm: number) => Patch,
): Task["run"] {
  return async (loop, state, { calm }) => ({
    ...(await own(loop, WorkingTree).perform(state, work)),
    ...fact?.(calm),
  });
}

/** The round's last snapshot is that of the files. */
const seen = (calm: number): Patch => ({ seenIn: calm, checkIn: 0, asideIn: 0 });

/** This process has run the round's check since the last snapshot, and that run is over. */
function hasBeenChecked({ checkIn, checkIsOver }: State, { since, calm }: Moment): boolean {
  return checkIn >= Math.max(since, 1) && (checkIsOver || checkIn !== calm);
}

/** A round that repeats its calls may still get work done, so the brake has the files looked at first. */
function looksAtFiles({ options, idle, toolless, needs }: State): boolean {
  return countsFiles(options) || (idle > 0 && toolless === 0 && !needs);
}

export const GIT_TASKS = {
  noteIgnored: {
    due: ({ options, ignoredAtStart }) => (checkpoints(options) || options.review) && ignoredAtStart === null,
    async run({ ctx }, { options }): Promise<Patch> {
      const rules = Repository.open(ctx).then(ignoreRules);
      return { ignoredAtStart: await (guards(options) ? rules : rules.catch(() => "")) };
    },
  },
  admit: {
    due: ({ admittedIn }, { since, ending }) => admittedIn < since && !ending,
    run({ ctx }, { options, owner }, { calm }) {
      const rival = rivalLoop(ctx, options, owner.since);
      return rival ? Promise.reject(new Error(rival)) : Promise.resolve({ admittedIn: calm });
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
      checkpoints(options) && (firstCommit || bestCommit) && recoveredIn < since,
    run: onFiles(
      (files) => files.recover(),
      (calm) => ({ recoveredIn: calm }),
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
    due: ({ tree, seenIn, found: { aside, committed, passed } }, { calm }) =>
      tree && !aside && !committed && passed === undefined && seenIn !== calm,
    run: onFiles((files) => files.resume(true), seen),
  },
  countFiles: {
    due: (state, { hurried }) =>
      state.found.files === undefined &&
      (state.tree || (looksAtFiles(state) && !hurried && !state.found.counted)),
    async run(loop, state) {
      const patch = await own(loop, WorkingTree).countFiles(state);
      return { ...patch, found: { ...patch.found, counted: true } };
    },
  },
  setAside: {
    due: (state, moment) => isInTheWay(state, moment) && state.asideIn !== moment.calm,
    run: onFiles(
      (files) => files.turnTo("start"),
      (calm) => ({ asideIn: calm }),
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
    due: ({ options, lookedIn }, { calm }) => keepsBest(options) && lookedIn !== calm,
    run: onFiles(
      (files) => files.look(),
      (calm) => ({ lookedIn: calm }),
    ),
  },
  begin: {
    due: (state, { calm }) =>
      (state.tree || looksAtFiles(state)) && (state.begunIn !== calm || state.checkIn),
    run: async (loop, state, { calm }) => ({
      ...(await own(loop, WorkingTree).begin(state)),
      begunIn: calm,
      checkIn: 0,
    }),
  },
} satisfies Record<string, Task>;
