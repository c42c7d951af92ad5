// The two changes of state that every round makes: as it opens, and as it is judged.
import { afterRound, defined, hintsAfter, opened, type Outcome, type State } from "../../index.ts";
import { judgeFiles } from "../git/state.ts";
import { blockedAfter } from "../limits/blocks.ts";
import { didNothingNew, progressOf } from "../rounds/progress.ts";
import { patched, reportLine, type Row } from "../rounds/state.ts";
import { judgeStuck } from "../unstick/escalation.ts";
import { requestsAfterError } from "../unstick/requests.ts";
import { judgeChallenge } from "../verify/challenge.ts";
import { withQuotation } from "../verify/instruction.ts";
import { judgeResults } from "../verify/ranking.ts";
import { judgeRepeatedWrites } from "../verify/repeated-writes.ts";
import { isChallenged } from "../verify/state.ts";
import { HINTS } from "./hints.ts";
import { STORED } from "./stored.ts";

export function openedRound(before: State): State {
  const state = {
    ...opened(before, STORED),
    claimStands: false,
    tree: before.tree && defined({ start: before.tree.start, last: before.tree.end }),
  };
  return patched(state, { ...requestsAfterError(state), ...withQuotation(state) });
}

/**
 * The state once a round is judged: its row of the table, the counts of rounds in a row, and the hints for the next
 * instruction.
 */
export function judgedRound(before: State, now: number): State {
  const { outcome, found, options } = before;
  if (!outcome) return before;
  const progress = progressOf(before);
  const row = rowOf(before, outcome);
  const idle = outcome.tools === 0 || outcome.claim === "blocked" || didNothingNew(before, progress);
  const plain: State = {
    ...afterRound(before, STORED, now),
    row,
    toolless: outcome.tools === 0 ? before.toolless + 1 : 0,
    idle: idle && !progress.gained && !progress.satisfied ? before.idle + 1 : 0,
    needs: outcome.needs ?? (outcome.cut === "stopped" ? before.needs : ""),
    blockedFor: blockedAfter(before),
    productive: before.productive + ((row.files && !progress.undone) || progress.gained ? 1 : 0),
  };
  const state = [judgeResults, judgeChallenge, judgeRepeatedWrites, judgeFiles, judgeStuck].reduce(
    (soFar, judge) => patched(soFar, judge(before, soFar, progress)),
    plain,
  );
  const hints = hintsAfter({ ...outcome, ...found }, state, HINTS);
  const wipe = state.wipe || Boolean(options.fresh) || hints.some((hint) => HINTS[hint].afterHandover);
  return hints.flatMap((hint) => HINTS[hint].counts ?? []).reduce(counted, { ...state, hints, wipe });
}

function rowOf(state: State, { seconds = 0, cost = 0, work = "", edited }: Outcome): Row {
  const { files = edited || undefined, names, deleted, unguarded } = state.found;
  const unfinished = state.outcome?.cut === "stopped" || undefined;
  const row = { round: state.iteration, seconds, cost, report: reportLine(state), work };
  return defined({
    ...row,
    files,
    names,
    deleted,
    unguarded,
    unfinished,
    answers: isChallenged(state) || undefined,
  });
}

function counted(state: State, intervention: string): State {
  const count = (state.interventions[intervention] ?? 0) + 1;
  return { ...state, interventions: { ...state.interventions, [intervention]: count } };
}
