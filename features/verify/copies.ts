// A model that has written its failed code again no longer gets to see it.
import { Loop, type RoundResult, type State } from "../../index.ts";
import type { Patch } from "../rounds/state.ts";

/** The round wrote code that has failed before. While that stays in view, the model will write it again. */
export function isCopy({ passed, touched, repeated, edited }: RoundResult): boolean {
  return passed === false && Boolean(touched || (repeated && edited));
}

/** From the first copy on, a handover follows every red round. Under --watch, a green check ends that. */
export function judgeCopies({ outcome, found, options, copying }: State): Patch {
  const copies =
    (copying && !(options.watch && found.passed)) || Boolean(outcome && isCopy({ ...outcome, ...found }));
  return { copying: copies, wipe: copies && found.passed === false };
}

export function hookCopies({ store, display, events }: Loop): void {
  let copied = store.state.copying;
  events.on("judged", () => {
    const { copying, iteration, options } = store.state;
    if (copying && !copied && !options.fresh) {
      display.warn(`Round ${iteration} wrote failed code again, so each red round now ends in a handover.`);
    }
    copied = copying;
  });
}
