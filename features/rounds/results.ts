// A round's results in a few words, wherever they are shown.
import type { MaybeText } from "../../index.ts";
import { FATES, type Findings } from "./state.ts";

export const mark = (passed: boolean): string => (passed ? "✓" : "✗");

function checkMark(passed: boolean, late?: boolean): string {
  return `check ${mark(passed)}${late ? " timed out (--check-timeout)" : ""}`;
}

export function resultsOf({ passed, timedOut, score, fate, unguarded }: Findings): MaybeText[] {
  return [
    passed !== undefined && checkMark(passed, timedOut),
    score !== undefined && `score ${score}`,
    fate && FATES[fate],
    unguarded && "not guarded",
  ];
}
