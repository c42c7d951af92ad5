// Every way in which the loop ends, and its exit code.
import { type Ending, type EndingRow, type Options, PLAIN_ENDINGS, RESUME } from "../../index.ts";
import { endsWhenMet } from "../options/table.ts";
import { BLOCK_WAITS, givesUpOnBlock } from "./blocks.ts";
import { LIMIT_ENDINGS } from "./limits.ts";

declare module "../../index.ts" {
  interface Endings {
    features: keyof typeof ROWS;
  }
  interface EndingRow {
    exit?: 1 | 2 | 3 | "limit"; // The exit code, if it is not 0. "limit" gives 3 under --until-done or --until-claimed, and else 0.
  }
}

/** Of the rows that apply, the first gives the ending. Its name is the `reason` of the result. */
const ROWS = {
  done: { says: "the goal is met", when: ({ met }): boolean => met },
  doubts: {
    says: "the check passes, but the work needs a look",
    when: ({ endsInDoubt }): boolean => endsInDoubt,
    exit: 3,
  },
  refused: {
    says: "the check passes, but gives no figure to rank rounds by",
    when: ({ figureless }): boolean => figureless,
    exit: 2,
  },
  asked: {
    ...PLAIN_ENDINGS.asked,
    when: ({ phase, wish }): boolean => phase !== "running" && wish !== "pause",
  },
  blocked: {
    says: "only you can lift what blocks the model",
    when: (state): boolean => givesUpOnBlock(state) && state.blockedFor > BLOCK_WAITS.length,
    exit: 3,
  },
  ...LIMIT_ENDINGS,
  overflow: { ...PLAIN_ENDINGS.overflow, exit: 1 },
  storage: {
    says: "it cannot work or save its state",
    when: (_state, { headless, trouble }): boolean => Boolean(headless && trouble),
    exit: 1,
    leaves: "on",
  },
  unreachable: {
    says: `the model cannot be reached. ${RESUME}`,
    when: (_state, { headless, unreachable }): boolean => Boolean(headless && unreachable),
    exit: 1,
    leaves: "on",
  },
  paused: {
    says: "it is paused. /loop goes on",
    when: ({ wish }): boolean => wish === "pause",
    leaves: "open",
  },
  guard: { says: `a step that must not fail keeps failing. ${RESUME}`, exit: 1, leaves: "on" },
  forked: PLAIN_ENDINGS.forked,
  goalless: PLAIN_ENDINGS.goalless,
} satisfies Record<string, EndingRow>;
export const ENDINGS: Record<Ending, EndingRow> = ROWS;

/** Why the loop is off, in words that are true of its options. */
export function reasonFor(ending: Ending, { check }: Options): string {
  return ending === "doubts" && !check
    ? "the model says that it is done, but the work needs a look"
    : ENDINGS[ending].says;
}

export function exitCode(ending: Ending, options: Options): number {
  const exit = ENDINGS[ending].exit ?? 0;
  if (exit !== "limit") return exit;
  return endsWhenMet(options) ? 3 : 0;
}
