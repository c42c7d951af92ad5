// What leaves doubt about a pass or a claim: a check that passes only as it was changed, fewer tests, a list, or a claim
// with no change behind it.
import { resolve } from "node:path";
import { isFile, isOver, Loop, plural, type State } from "../../index.ts";
import { ChangeRecord, isWork } from "../changes/record.ts";
import { endsOnClaim } from "../options/table.ts";
import { service } from "../util/service.ts";
import { listed } from "../util/text.ts";
import { printsCount } from "./counts.ts";
import { isWorkList, readList } from "./lists.ts";
import { changedOriginals, Originals } from "./originals.ts";
import { isChallenged } from "./state.ts";
import { type Trial, untriedDoubt } from "./trial.ts";
import { WorkLists } from "./work-lists.ts";

/** The most open boxes that the doubts name one by one. */
const NAMED_BOXES = 20;
const NOTHING_CHANGED = "No file has changed since the goal was given.";

/**
 * The doubt about a passing run that counts fewer `tests` than there were at the start, or none at all. A run with no
 * count is in doubt only if the check `mustCount`.
 */
export function countDoubts(state: State, tests: number | null, mustCount = false): string[] {
  const { testsAtStart, allowed, defining } = state;
  // The tests that are gone may have been in the files that the user has given up.
  if (allowed.some((path) => defining[path])) return [];
  if (tests === 0) return ["The check's output counts no test."];
  if (!testsAtStart || (tests ?? (mustCount ? 0 : Infinity)) >= testsAtStart) return [];
  const now = tests === null ? "has no count of tests" : `counts ${plural(tests, "test")}`;
  return [`The check's output ${now}, and counted ${testsAtStart} at the start.`];
}

/** What is wrong with the work lists as wholes, and their open boxes. */
function listDoubts(loop: Loop, state: State): { faults: string[]; open: string[] } {
  const [lists, { cwd }] = [service(loop, WorkLists), loop.ctx];
  const faults = lists
    .find(state, false)
    .overlong.map((name) => `${name} names more files than the loop reads.`);
  const open: string[] = [];
  for (const [name, { content, start, now }] of Object.entries(state.boxes)) {
    if (!isWorkList(state, cwd, name)) continue;
    const file = resolve(cwd, name);
    const boxes = lists.boxesOf(content, file);
    const fault = isFile(file)
      ? (readList(file).fault ?? (!boxes && "it is nested too deeply"))
      : "it is gone";
    open.push(...(boxes?.open ?? []).map((box) => `${name} has an open box: ${box}`));
    if (fault) faults.push(`${name} cannot be read whole: ${fault}.`);
    else if (now.all < start.all)
      faults.push(`${name} has lost ${start.all - now.all} of its boxes, which were not ticked.`);
  }
  return { faults, open };
}

/** The doubt about work that is only ticks, or that is nothing at all. The latter is raised once, and alone. */
async function workDoubts(loop: Loop, state: State, hasOthers: boolean): Promise<string[]> {
  const { boxes, changedOtherFiles, options, challenge } = state;
  const ticked = Object.keys(boxes).filter(
    (name) => Number(boxes[name]?.now.ticked) > Number(boxes[name]?.start.ticked),
  );
  const asksIfEmpty = endsOnClaim(options) && !challenge && !hasOthers && isOver(state.outcome);
  if (changedOtherFiles || (ticked.length === 0 && !asksIfEmpty)) return [];
  const work = (await service(loop, ChangeRecord).sinceStart())?.filter(isWork);
  if (!work || work.some(({ path }) => !Object.hasOwn(boxes, path))) return [];
  if (ticked.length > 0) return [`Boxes were ticked in ${listed(ticked)}, and no other file has changed.`];
  return work.length === 0 ? [NOTHING_CHANGED] : [];
}

/** Collects all doubts. If the `trial` of the user's tests has passed, its count of tests is the one that holds. */
export async function findDoubts(
  loop: Loop,
  state: State,
  trial?: Trial,
): Promise<Pick<State, "doubts" | "doubtCount" | "claimStands">> {
  const paths = trial?.paths ?? changedOriginals(state);
  const ofFiles =
    paths.length > 0 && (trial?.doubt ?? untriedDoubt(paths, "the loop ended before that could be tried"));
  const { text } = await service(loop, Originals).definition();
  const tests = trial?.tests === undefined ? state.tests : trial.tests;
  const { faults, open } = listDoubts(loop, state);
  const others = [
    ...(state.options.check ? countDoubts(state, tests, printsCount(text)) : []),
    ...faults,
    ...(await workDoubts(loop, state, faults.length + open.length > 0)),
  ];
  const more = open.length > NAMED_BOXES ? [`${open.length - NAMED_BOXES} more boxes are open.`] : [];
  return {
    doubts: [...(ofFiles ? [ofFiles] : []), ...others, ...open.slice(0, NAMED_BOXES), ...more],
    doubtCount: (ofFiles ? paths.length : 0) + others.length + open.length,
    claimStands: Boolean(ofFiles),
  };
}

/** The doubts for the ending and the result. Open boxes count only after a pass or a claim. */
export function remainingDoubts(state: State): string[] {
  const { check, standing, unchecked, tests } = state;
  if (state.met || isChallenged(state)) return state.doubts;
  const paths = changedOriginals(state);
  return [
    ...(paths.length > 0 ? [`Files that define the check have changed: ${listed(paths)}.`] : []),
    ...countDoubts(state, check?.passed && !standing && !unchecked ? tests : null),
  ];
}
