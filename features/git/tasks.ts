// The work between rounds on the files, and when each piece is due.
import { isOver, type Moment, type State } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import { isAnyCallOpen, watchesCalls } from "../changes/state.ts";
import { hasGuards, keepsBest, takesCheckpoints } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import type { Task } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { rivalLoop } from "./admit.ts";
import { GuardedFiles } from "./guards.ts";
import { ignoreRules } from "./ignored.ts";
import { Repository } from "./repository.ts";
import { goesBack, hasSnapshots, isRoundAtWork } from "./state.ts";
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

/** Records that the latest look shows the files as they are in this epoch. */
const seen = (epoch: number): Patch => ({ seenIn: epoch, checkIn: 0, asideIn: 0 });

/** Whether this process has run the check since the latest look, and that run is over. */
function hasBeenChecked({ checkIn, checkIsOver }: State, { since, epoch }: Moment): boolean {
  return checkIn >= Math.max(since, 1) && (checkIsOver || checkIn !== epoch);
}

/** Makes a task of a look at the files. */
const look: Task["run"] = async (loop, state, { epoch }) => ({
  ...(await service(loop, WorkingTree).look(state)),
  ...seen(epoch),
});

const isUnseen = (state: State, { epoch }: Moment): boolean =>
  Boolean(state.tree || watchesCalls(state)) && state.seenIn !== epoch;

export const GIT_TASKS = {
  firstLook: {
    due: ({ stamped }, { ending }) => !stamped && !ending,
    async run(loop, state): Promise<Patch> {
      const record = service(loop, ChangeRecord);
      await record.begin(state.iteration > state.base);
      // A round that was left open keeps its account of who was at work.
      return state.open ? { stamped: true } : { ...(await record.verdict(state)).next, stamped: true };
    },
  },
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
    due: (state) => (state.outcome && isRoundAtWork(state)) || (state.stamped && isAnyCallOpen(state)),
    run: look,
  },
  afterCheck: {
    due: hasBeenChecked,
    async run(loop, state, { epoch }): Promise<Patch> {
      const tree = service(loop, WorkingTree);
      const isGuarded = hasSnapshots(state) && isOver(state.outcome);
      const patch = await (isGuarded
        ? tree.perform(state, (files) => files.afterCheck())
        : tree.look(state, "loop"));
      return { ...patch, ...seen(epoch), begunIn: 0 };
    },
  },
  resume: {
    due: (state, moment) => {
      const { aside, committed, passed } = state.found;
      return (
        !aside &&
        !committed &&
        passed === undefined &&
        isUnseen(state, moment) &&
        (state.tree || !moment.skipSlowWork)
      );
    },
    run: look,
  },
  countFiles: {
    due: (state, { skipSlowWork }) =>
      state.found.files === undefined &&
      (state.tree || (watchesCalls(state) && !skipSlowWork && !state.found.counted)),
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
  look: { due: (state, moment) => state.options.check && isUnseen(state, moment), run: look },
  compareWithBest: {
    due: (state, { epoch }) => keepsBest(state.options) && !hasSnapshots(state) && state.lookedIn !== epoch,
    run: onFiles(
      (files) => files.compareWithBest(),
      (epoch) => ({ lookedIn: epoch }),
    ),
  },
  begin: {
    due: (state, { epoch }) => (state.tree || watchesCalls(state)) && state.begunIn !== epoch,
    run: async (loop, state, { epoch }) => ({
      ...(await service(loop, WorkingTree).begin(state)),
      begunIn: epoch,
    }),
  },
} satisfies Record<string, Task>;
