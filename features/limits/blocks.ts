// A goal that only the user can unblock ends, so that no night is spent on repeating the block.
import type { State } from "../../index.ts";
import { endsWhenMet } from "../options/table.ts";

/** Seconds to wait after the first, the second and the third blocked round in a row. The fourth ends the loop. */
export const BLOCK_WAITS = [0, 60, 240];

/** A loop with no end of its own never does, and --delay is how a user asks to wait. */
export const givesUpOnBlock = ({ options }: State): boolean => endsWhenMet(options) && !options.delay;

export function blockWait(state: State): number {
  return (givesUpOnBlock(state) && BLOCK_WAITS[state.blockedFor - 1]) || 0;
}

/** The blocked rounds in a row once a round is judged. A changed file starts the count anew, and so does a message. */
export function blockedAfter({ outcome, found, blockedFor, idle }: State): number {
  if (outcome?.claim !== "blocked") return 0;
  const wasWoken = idle === 0;
  return found.files || wasWoken ? 1 : blockedFor + 1;
}
