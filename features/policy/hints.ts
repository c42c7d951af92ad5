// All hints to the model, in the order in which an instruction has them.
import { type Hint, type HintRow, PLAIN_HINTS } from "../../index.ts";
import { GIT_HINTS } from "../git/words.ts";
import { HANG_HINTS } from "../limits/hangs.ts";
import { FILE_HINTS } from "../runtime/specification.ts";
import { UNSTICK_HINTS } from "../unstick/escalation.ts";
import { VERIFY_HINTS } from "../verify/instruction.ts";
import { IDLE_HINTS } from "./pace.ts";

export const HINTS: Record<Hint, HintRow> = {
  ...HANG_HINTS,
  ...PLAIN_HINTS,
  ...IDLE_HINTS,
  ...FILE_HINTS,
  ...VERIFY_HINTS,
  ...GIT_HINTS,
  ...UNSTICK_HINTS,
};

/** Hints that ask a question, to which words are a full answer. */
export const QUESTIONS: Hint[] = ["blocked", "doubts"];
/** Hints that push the model to act, each in its own way. It gets the first that applies, and none beside a question. */
export const NUDGES: Hint[] = ["forceCall", "barren", "toolless", "failed", "rewritten", "idle", "unchanged"];
