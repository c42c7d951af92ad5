// What a round has come to, by all that the tasks after it have found.
import type { State } from "../../index.ts";

/** So many rounds in a row that lead nowhere make a plateau. */
export const PLATEAU = 10;

export interface Progress {
  gained: boolean; // It has reached something that no round had.
  satisfied: boolean; // Nothing more is needed for now.
  pending: boolean; // Its work is on trial, and may yet be undone.
  undone: boolean;
  stalled: boolean; // Its changes, like those before them, have led nowhere.
}

export function progressOf({ options, found, tree, setbacks }: State): Progress {
  const undone = Boolean(found.takenBack && found.files && !found.intact);
  return {
    gained: Boolean(found.best && !found.unguarded),
    satisfied: Boolean(options.watch && found.passed),
    pending: tree !== null,
    undone,
    stalled:
      Boolean((found.sameFailure || found.oldFailure) && found.files) || (undone && setbacks + 1 >= PLATEAU),
  };
}

/** All calls and results of the round have been seen lately, and left no change behind. */
export function didNothingNew({ outcome, found }: State, { undone }: Progress): boolean {
  return Boolean(outcome?.repeated && (!found.files || undone));
}
