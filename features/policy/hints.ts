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
