// Whether a round has made progress, judged by all that the tasks after it have found.
import type { State } from "../../index.ts";

/** So many rounds in a row that lead nowhere make a plateau. */
export const PLATEAU = 10;

export interface Progress {
  gained: boolean; // The round has reached something that no earlier one had.
  satisfied: boolean; // Nothing more is needed for now.
  pending: boolean; // The round's work may yet be taken back.
  undone: boolean;
  stalled: boolean; // The round's changes, like those before them, have led nowhere.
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

/** Whether the round has left no change behind, and has only got results that it had seen, or filled its context again and again. */
export function didNothingNew({ outcome, found }: State, { undone }: Progress): boolean {
  const learntNothing = outcome?.repeated || (outcome?.cut === "overflowing" && !outcome.edited);
  return Boolean(learntNothing && (!found.files || undone));
}
