// What leaves doubt about a pass or a claim: a check that passes only as the model changed it, fewer tests, or a list.
import { resolve } from "node:path";
import { isFile, Loop, plural, type State } from "../../index.ts";
import { changedSinceStart } from "../git/since-start.ts";
import { listed } from "../util/text.ts";
import { boxesIn, isWorkList, readList } from "./lists.ts";
import { type Trial, untriedDoubt } from "./trial.ts";

/** The most open boxes that the doubts name one by one. */
const NAMED_BOXES = 20;

/** The doubt about a passing run that counts fewer `tests` than there were at the start, or none at all. */
export function countDoubts({ testsAtStart }: Pick<State, "testsAtStart">, tests: number | null): string[] {
  if (tests === 0) return ["The check's output counts no test."];
  if (tests === null || tests >= (testsAtStart ?? 0)) return [];
  return [`The check's output counts ${plural(tests, "test")}, and counted ${testsAtStart} at the start.`];
}

/** What is wrong with a work list as a whole, and its open boxes. */
function listDoubts(
  name: string,
  { start, now }: State["boxes"][string],
  cwd: string,
): { faults: string[]; open: string[] } {
  const path = resolve(cwd, name);
  const { text, fault } = isFile(path) ? readList(path) : { text: "", fault: "it is gone" };
  const boxes = boxesIn(text);
  const open = (boxes?.open ?? []).map((box) => `${name} has an open box: ${box}`);
  if (fault || !boxes)
    return { faults: [`${name} cannot be read whole: ${fault ?? "it is nested too deeply"}.`], open };
  const fewer =
    now.all < start.all ? [`${name} had ${start.all} boxes at the start, and has ${now.all} now.`] : [];
  return { faults: fewer, open };
}

async function onlyTicked(loop: Loop, state: State): Promise<string[]> {
  const ticked = Object.entries(state.boxes).flatMap(([name, { start, now }]) =>
    now.ticked > start.ticked ? name : [],
  );
  if (ticked.length === 0 || state.changedOtherFiles) return [];
  const changed = await changedSinceStart(loop.ctx).catch(() => undefined);
  if (!changed || changed.some(({ path }) => !Object.hasOwn(state.boxes, path))) return [];
  return [`Boxes were ticked in ${listed(ticked)}, and no other file has changed.`];
}

/**
 * Collects all doubts. A `trial` is a run of the check with its original files. Without one, every changed file that
 * defines the check is a doubt. If the trial has passed, its count of tests is the one that holds.
 */
export async function findDoubts(
  loop: Loop,
  state: State,
  trial?: Trial,
): Promise<Pick<State, "doubts" | "doubtCount">> {
  const { cwd } = loop.ctx;
  const paths = Object.keys(state.tampered);
  const ofFiles =
    paths.length > 0 && (trial?.doubt ?? untriedDoubt(paths, "the loop ended before that could be tried"));
  const lists = Object.entries(state.boxes).flatMap(([name, list]) =>
    isWorkList(state, cwd, name) ? listDoubts(name, list, cwd) : [],
  );
  const others = [
    ...countDoubts(state, state.options.check ? (trial?.tests ?? state.tests) : null),
    ...lists.flatMap(({ faults }) => faults),
    ...(await onlyTicked(loop, state)),
  ];
  const open = lists.flatMap((list) => list.open);
  const more = open.length > NAMED_BOXES ? [`${open.length - NAMED_BOXES} more boxes are open.`] : [];
  return {
    doubts: [...(ofFiles ? [ofFiles] : []), ...others, ...open.slice(0, NAMED_BOXES), ...more],
    doubtCount: (ofFiles ? paths.length : 0) + others.length + open.length,
  };
}

/** Whether the latest round has ended in a pass or a claim that left doubts. */
export const isChallenged = ({ notes }: State): boolean => notes.includes("doubts");

/** The doubts for the ending and the result. Open boxes count only after a pass or a claim. */
export function remainingDoubts(state: State): string[] {
  const { tampered, check, standing, unchecked, tests } = state;
  if (state.met || isChallenged(state)) return state.doubts;
  const paths = Object.keys(tampered);
  return [
    ...(paths.length > 0 ? [`The model has changed files that define the check: ${listed(paths)}.`] : []),
    ...countDoubts(state, check?.passed && !standing && !unchecked ? tests : null),
  ];
}
