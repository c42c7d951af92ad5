// How long the loop waits between rounds: --delay, --watch, and the brake on idle rounds.
import {
  endOfRest,
  type Facts,
  IDLE_ROUNDS,
  type NoteRow,
  type NoteRows,
  restOf,
  type State,
} from "../index.ts";
import { isPoisoned } from "./handover.ts";
import { watchesUntil } from "./verify/watch.ts";

export const IDLE_NOTES = {
  idle: {
    says: "The last rounds did nothing new. If you are waiting for something, wait inside one shell command instead of ending your turn.",
    when: ({ claim }, { idle, row }) => idle >= IDLE_ROUNDS && !(claim === "blocked" && row?.files),
  },
  blocked: {
    says: "You reported a block. If it is a choice that is yours to make, assume something reasonable and record the assumption. Never get round a missing credential, permission or approval: leave that to the user, and turn to other work.",
    when: ({ claim }) => claim === "blocked",
  },
} satisfies Record<string, NoteRow>;

declare module "../index.ts" {
  interface Notes {
    idle: keyof typeof IDLE_NOTES;
  }
}

/** Seconds between the latest round or error and the next instruction. */
export function pacedRest(state: State, notes: NoteRows): number {
  if (isPoisoned(state)) return 0;
  if (state.failure || state.open) return restOf(state);
  const asked = state.notes.map((note) => notes[note]?.wait?.(state) ?? 0);
  return Math.max(restOf(state), state.options.delay ?? 0, ...asked);
}

/** When the wait ends or ended; 0 if there was none. Of a wait, only `--delay` outlives a restart. */
export function wakeTime(state: State, facts: Facts, notes: NoteRows): number {
  const { options, restAt, wokenAt, open } = state;
  const owesDelay = wokenAt <= restAt && facts.since >= restAt && !open;
  const delayed = owesDelay ? restAt + (options.delay ?? 0) * 1000 : 0;
  return watchesUntil(state) ?? Math.max(delayed, endOfRest(state, facts, pacedRest(state, notes)));
}
