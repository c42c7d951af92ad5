// Hides the earlier rounds from a model that has written its failed code again.
import { Loop, type RoundResult, type State } from "../../index.ts";
import type { Patch } from "../rounds/state.ts";

/**
 * Whether an edit tool has written again what it wrote in a recent round, the round did nothing else that is new, and
 * the check fails. While that code stays in view, the model will write it again.
 */
export function isRepeatedWrite({ passed, repeated, edited, sameEdits, files }: RoundResult): boolean {
  return passed === false && Boolean((repeated && edited) || (sameEdits && files === 0));
}

/**
 * From the first repeated write on, a handover follows every round that fails the check. Under --watch, a green check
 * ends that.
 */
export function judgeRepeatedWrites({ outcome, found, options, copying }: State): Patch {
  const copies =
    (copying && !(options.watch && found.passed)) ||
    Boolean(outcome && isRepeatedWrite({ ...outcome, ...found }));
  return { copying: copies, wipe: copies && found.passed === false };
}

export function hookRepeatedWrites({ store, display, events }: Loop): void {
  let copied = store.state.copying;
  events.on("judged", () => {
    const { copying, iteration, options } = store.state;
    if (copying && !copied && !options.fresh) {
      display.warn(
        `Round ${iteration} wrote failed code again. From now on, the model gets a fresh context after each round that fails the check.`,
      );
    }
    copied = copying;
  });
}
