// The two changes of state that every round makes: as it opens, and as it is judged.
import { booked, defined, notesAfter, opened, type Outcome, type State } from "../../index.ts";
import { judgeFiles } from "../git/state.ts";
import { climbLadder } from "../unstick/ladder.ts";
import { pressureAfterError } from "../unstick/pressure.ts";
import { judgeChallenge } from "../verify/challenge.ts";
import { judgeCopies } from "../verify/copies.ts";
import { judgeResults } from "../verify/ranking.ts";
import { NOTES } from "./notes.ts";
import { didNothingNew, progressOf } from "./progress.ts";
import { patched, reportLine, type Row } from "./state.ts";

export function openedRound(before: State): State {
  const state = {
    ...opened(before),
    found: {},
    changed: null,
    tamperedBefore: before.open ? before.tamperedBefore : before.tamperedAs,
    tree: before.tree && defined({ start: before.tree.start, last: before.tree.end }),
  };
  return patched(state, pressureAfterError(state));
}

/** Books a round that is over: its row, its streaks and the notes for the next. */
export function judgedRound(before: State, now: number): State {
  const { outcome, found, options } = before;
  if (!outcome) return before;
  const progress = progressOf(before);
  const row = rowOf(before, outcome);
  const idle = outcome.tools === 0 || outcome.claim === "blocked" || didNothingNew(before, progress);
  const plain: State = {
    ...booked(before, now),
    found: {},
    row,
    toolless: outcome.tools === 0 ? before.toolless + 1 : 0,
    idle: idle && !progress.gained && !progress.satisfied ? before.idle + 1 : 0,
    needs: outcome.needs ?? (outcome.cut === "stopped" ? before.needs : ""),
    productive: before.productive + ((row.files && !progress.undone) || progress.gained ? 1 : 0),
  };
  const state = [judgeResults, judgeChallenge, judgeCopies, judgeFiles, climbLadder].reduce(
    (soFar, judge) => patched(soFar, judge(before, soFar, progress)),
    plain,
  );
  const notes = notesAfter({ ...outcome, ...found }, state, NOTES);
  const wipe = state.wipe || Boolean(options.fresh) || notes.some((note) => NOTES[note].afterHandover);
  return notes.flatMap((note) => NOTES[note].counts ?? []).reduce(counted, { ...state, notes, wipe });
}

function rowOf(state: State, { seconds = 0, cost = 0, work = "", edited }: Outcome): Row {
  const { files = edited || undefined, names, deleted, unguarded } = state.found;
  const unfinished = state.outcome?.cut === "stopped" || undefined;
  const row = { round: state.iteration, seconds, cost, report: reportLine(state), work };
  return defined({ ...row, files, names, deleted, unguarded, unfinished });
}

function counted(state: State, intervention: string): State {
  const count = (state.interventions[intervention] ?? 0) + 1;
  return { ...state, interventions: { ...state.interventions, [intervention]: count } };
}
