// --watch: no round while the check passes.
import { isOver, type State } from "../../index.ts";

/** Seconds between two checks, without --delay. */
const WATCH_SECONDS = 60;

export function isWatching({ options, phase, check, checked, outcome }: State): boolean {
  return Boolean(options.watch && phase === "running" && checked && check?.passed && !isOver(outcome));
}

/** The time until which no round is needed. */
export function watchesUntil(state: State): number | undefined {
  const { checked, options } = state;
  return checked && isWatching(state) ? checked.at + (options.delay ?? WATCH_SECONDS) * 1000 : undefined;
}
