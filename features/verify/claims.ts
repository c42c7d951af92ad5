// Reads LOOP_DONE, and says when a claim or a pass ends the loop.
import type { Outcome, State } from "../../index.ts";
import { endsOnClaim } from "../options/table.ts";
import { blockIn, proseLines } from "../rounds/replies.ts";

const MARKER = /LOOP_DONE|<promise> *COMPLETE *<\/promise>/;
const ALONE = new RegExp(
  String.raw`^ {0,3}(?:(?:[-*+•]|\d+[.)]|#+) +)?[*_\x60]*(?:${MARKER.source})[*_\x60.\s]*$`,
);

/**
 * Reads a reply's claim, which is LOOP_DONE alone on the last line. Anywhere else the marker is unclear, and the model
 * is told so.
 */
export function claimIn(reply: string): Outcome["claim"] {
  const last = reply.trimEnd().split("\n").at(-1) ?? "";
  if (ALONE.test(last) && proseLines(reply.trimEnd()).at(-1) === last) return "done";
  if (blockIn(reply) !== undefined) return "blocked";
  return MARKER.test(reply) ? "unclear" : undefined;
}

/** Whether the round made a claim that would end the loop, as far as the check can tell. */
export function claimHolds({ options, outcome, found }: State): boolean {
  const checks = !options.check || (found.passed === true && found.fate !== "back");
  return endsOnClaim(options) && outcome?.claim === "done" && checks;
}

/** Whether the round's pass or claim would end the loop, doubts and the reviewer aside. */
export function wouldEnd(state: State): boolean {
  const { options, found } = state;
  if (!options["until-done"] || !options.check) return claimHolds(state);
  return found.passed === true && found.fate !== "back";
}

export function isMet(state: State): boolean {
  const { options, found } = state;
  const confirmed = !options.review || !endsOnClaim(options) || found.verdict === "PASS";
  return wouldEnd(state) && !found.doubted && confirmed;
}
