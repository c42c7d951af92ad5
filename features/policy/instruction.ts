// What the options add to an instruction, and what a block or a challenge takes out of it.
import {
  CALL_TO_ACT,
  endlessRules,
  type InstructionParts,
  joinTruthy,
  type State,
  WORK_RULES,
} from "../../index.ts";
import { gitAdvice } from "../git/words.ts";
import { isLastRound } from "../limits/limits.ts";
import { handsOver, hasLimit } from "../options/table.ts";
import { ASK_FOR_NOTES } from "../rounds/notes.ts";
import { fileAdvice } from "../runtime/specification.ts";
import { roomFor } from "../runtime/window.ts";
import { PROGRESS_FILE } from "../util/files.ts";
import { checkAdvice, resultsReport, rulesFor } from "../verify/instruction.ts";
import { NUDGES, QUESTIONS } from "./hints.ts";

const LAST_ROUND =
  "This is the last round. Start nothing that you cannot finish, and leave things working. End with an account of the whole run, as that is the reply that the user reads.";
const KEEP_PROGRESS = `Keep ${PROGRESS_FILE} current, newest last: what is done, decided and next. It outlives your context.`;

export function instructionParts(state: State, window?: number): InstructionParts {
  const { options, hints } = state;
  const isLast = isLastRound(state);
  const [withinGoal = "", goesOn = ""] = endlessRules(
    hasLimit(options) ? "a limit or the user ends" : undefined,
  );
  const endless = isLast ? [withinGoal] : [withinGoal, goesOn];
  const isAsked = QUESTIONS.some((hint) => hints.includes(hint));
  const nudge = isAsked ? undefined : NUDGES.find((hint) => hints.includes(hint));
  return {
    report: resultsReport(state, roomFor(state, window)),
    rules: [...(isAsked ? [] : WORK_RULES), ...(rulesFor(state) ?? endless), ASK_FOR_NOTES],
    advice: joinTruthy(
      "\n\n",
      isLast && LAST_ROUND,
      checkAdvice(state),
      fileAdvice(state),
      handsOver(options) && KEEP_PROGRESS,
      gitAdvice(state, isAsked),
      !isAsked && CALL_TO_ACT,
    ),
    hints: hints.filter((hint) => hint === nudge || !NUDGES.includes(hint)),
  };
}
