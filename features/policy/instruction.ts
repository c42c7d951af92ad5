// What the options add to an instruction.
import { endlessRules, type InstructionParts, joinTruthy, type State } from "../../index.ts";
import { gitAdvice } from "../git/words.ts";
import { isLastRound } from "../limits/limits.ts";
import { handsOver, hasLimit } from "../options/table.ts";
import { ASK_FOR_NOTES } from "../rounds/notes.ts";
import { fileAdvice } from "../runtime/specification.ts";
import { roomFor } from "../runtime/window.ts";
import { PROGRESS_FILE } from "../util/files.ts";
import { checkAdvice, resultsReport, rulesFor } from "../verify/instruction.ts";

const LAST_ROUND = "This is the last round. Start nothing that you cannot finish, and leave things working.";
const KEEP_PROGRESS = `Keep ${PROGRESS_FILE} current, newest last: what is done, decided and next. It outlives your context.`;

export function instructionParts(state: State, window?: number): InstructionParts {
  const { options } = state;
  const isLast = isLastRound(state);
  const endless = endlessRules(hasLimit(options) ? "a limit or the user ends" : undefined);
  return {
    report: resultsReport(state, roomFor(state, window)),
    rules: joinTruthy("\n", rulesFor(state) || (!isLast && endless), ASK_FOR_NOTES),
    advice: joinTruthy(
      "\n\n",
      isLast && LAST_ROUND,
      checkAdvice(state),
      fileAdvice(state),
      handsOver(options) && KEEP_PROGRESS,
      gitAdvice(state),
    ),
  };
}
