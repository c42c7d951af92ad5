// What the options add to an instruction.
import { endlessRules, type InstructionParts, joined, type State } from "../../index.ts";
import { handsOver, hasLimit } from "../command/options.ts";
import { PROGRESS_FILE } from "../files.ts";
import { gitAdvice } from "../git/words.ts";
import { isLastRound } from "../limits.ts";
import { fileAdvice } from "../specification.ts";
import { checkAdvice, resultsReport, rulesFor } from "../verify/instruction.ts";
import { roomFor } from "../window.ts";
import { ASK_FOR_REMARKS } from "./remarks.ts";

const LAST_ROUND = "This is the last round. Start nothing that you cannot finish, and leave things working.";
const KEEP_PROGRESS = `Keep ${PROGRESS_FILE} current, newest last: what is done, decided and next. It outlives your context.`;

export function instructionParts(state: State, window?: number): InstructionParts {
  const { options } = state;
  const isLast = isLastRound(state);
  const endless = endlessRules(hasLimit(options) ? "a limit or the user ends" : undefined);
  return {
    report: resultsReport(state, roomFor(state, window)),
    rules: joined("\n", rulesFor(state) || (!isLast && endless), ASK_FOR_REMARKS),
    advice: joined(
      "\n\n",
      isLast && LAST_ROUND,
      checkAdvice(state),
      fileAdvice(state),
      handsOver(options) && KEEP_PROGRESS,
      gitAdvice(state),
    ),
  };
}
