// What leaves doubt about a pass or a claim: a changed check, fewer tests, or a list that is not done.
import { resolve } from "node:path";
import { isFile, noted, plural, type State } from "../../index.ts";
import type { Patch } from "../rounds/state.ts";
import { tamperDoubt } from "./definition.ts";
import { openBoxesIn, specifications } from "./lists.ts";

/** Of each kind, so many are named. */
const NAMED_DOUBTS = 20;

/** Those that are known without reading a file. */
function checkDoubts({ tampered, tests, testsAtStart, check, standing, unchecked }: State): string[] {
  const files = Object.entries(tampered).map(([path, round]) => tamperDoubt(path, round));
  const count = check?.passed && !standing && !unchecked ? tests : null;
  const fewer =
    count === 0
      ? "The check's output counts no test."
      : count !== null &&
        count < (testsAtStart ?? 0) &&
        `The check's output counts ${plural(count, "test")}, and counted ${testsAtStart} at the start.`;
  return [...firstOf(files, "such files have changed"), ...(fewer ? [fewer] : [])];
}

function listDoubts(state: State, cwd: string): string[] {
  const lists = specifications(state, cwd);
  const gone = state.lists.filter((name) => !isFile(resolve(cwd, name)));
  const faults = [...gone.map((name) => ({ name, fault: "it is gone" })), ...lists];
  const boxes = lists.flatMap(({ name, text }) =>
    openBoxesIn(text).map((box) => `${name} has an open box: ${box}`),
  );
  return [
    ...faults.flatMap(({ name, fault }) => (fault ? `${name} cannot be read whole: ${fault}.` : [])),
    ...firstOf(boxes, "boxes are open"),
  ];
}

function firstOf(doubts: string[], rest: string): string[] {
  const more = doubts.length - NAMED_DOUBTS;
  return more > 0 ? [...doubts.slice(0, NAMED_DOUBTS), `${more} more ${rest}.`] : doubts;
}

export const doubtsNow = (state: State, cwd: string): string[] => [
  ...checkDoubts(state),
  ...listDoubts(state, cwd),
];

/** A check that passes outside a round ends the loop only on the terms of one that follows a round. */
export function doubtedPass(state: State, cwd: string): Patch {
  const doubts = doubtsNow(state, cwd);
  if (doubts.length === 0 || state.challenged) return { doubts };
  return { doubts, met: false, notes: noted(state, "doubts").notes };
}

/** For the ending and the result. Open boxes are a doubt only of a pass or a claim. */
export function remainingDoubts(state: State): string[] {
  return state.met || state.notes.includes("doubts") ? state.doubts : checkDoubts(state);
}
