// How long the loop waits between rounds: --delay, --watch, and the slowdown after idle rounds.
import {
  endOfWait,
  type Facts,
  type HintRow,
  type HintRows,
  IDLE_ROUNDS,
  type State,
  waitSeconds,
} from "../../index.ts";
import { blockWait } from "../limits/blocks.ts";
import { watchesUntil } from "../verify/watch.ts";
import { isPoisoned } from "./handover.ts";

export const IDLE_HINTS = {
  idle: {
    says: "The last rounds did nothing new. If you are waiting for something, wait inside one shell command instead of ending your turn.",
    when: (_round, { idle }) => idle >= IDLE_ROUNDS,
  },
  blocked: {
    says: ({ needs }) =>
      `You reported a block${needs && `: "${needs}"`}. Find out only whether it still holds. If it does, say so again with LOOP_BLOCKED. If it does not, or is a choice that is yours to make, go on with the goal. Never get round a missing credential, permission or approval.`,
    when: ({ claim }) => claim === "blocked",
    wait: blockWait,
  },
} satisfies Record<string, HintRow>;

declare module "../../index.ts" {
  interface Hints {
    idle: keyof typeof IDLE_HINTS;
  }
}

/** Seconds between the latest round or error and the next instruction. */
export function pacedWait(state: State, rows: HintRows): number {
  if (isPoisoned(state)) return 0;
  if (state.failure || state.open) return waitSeconds(state);
  const asked = state.hints.map((hint) => rows[hint]?.wait?.(state) ?? 0);
  return Math.max(waitSeconds(state), state.options.delay ?? 0, ...asked);
}

/** When the wait ends or ended; 0 if there was none. Of a wait, only `--delay` outlives a restart. */
export function wakeTime(state: State, facts: Facts, rows: HintRows): number {
  const { options, restAt, wokenAt, open } = state;
  const owesDelay = wokenAt <= restAt && facts.since >= restAt && !open;
  const delayed = owesDelay ? restAt + (options.delay ?? 0) * 1000 : 0;
  return watchesUntil(state) ?? Math.max(delayed, endOfWait(state, facts, pacedWait(state, rows)));
}
