// The model's own words in an ending: its report of the work, its answer to a challenge, and its notes.
import { joinTruthy, Loop, type MaybeText, oneLine, type State } from "../../index.ts";
import type { Totals } from "../rounds/ledger.ts";
import { modelsNotes, notesIn } from "../rounds/notes.ts";
import { blockIn, ownWords, withoutMarkup } from "../rounds/replies.ts";
import type { Row } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { isChallenged } from "../verify/state.ts";

/** A challenge ends after a few rounds, so the report of the work is among this many. */
const ROUNDS_READ = 6;

export interface Account {
  row?: Row; // The last round that did more than answer a challenge.
  report: string;
  reason: string; // What the last round said to a challenge.
}

export function accountOf({ store }: Loop, { open, row: last }: State): Account {
  const rows = store.log.totals.rows.slice(-ROUNDS_READ);
  const rounds = store.rounds(ROUNDS_READ + Number(open));
  const replyOf = (row?: Row | null): string => reportOf(rounds.find(({ number }) => number === row?.round));
  const row = rows.findLast(({ answers, files, unfinished }) => !(answers && !files) && !unfinished);
  return {
    row,
    report: replyOf(row),
    reason: last?.answers && last.round !== row?.round ? replyOf(last) : "",
  };
}

/** A reply as running text, without markers, and without the notes and blocks that the ending gives anyway. */
function retold(reply: string, most: number): string {
  const elsewhere = [...notesIn(reply), blockIn(reply) ?? ""].join("\n");
  const lines = ownWords(reply).filter(
    (line) => !elsewhere.includes(oneLine(line).replace(/^[-*+•\s]+|…$/g, "")),
  );
  return oneLine(lines.map(withoutMarkup).join(" "), most);
}

export function reasonLine(state: State, { reason }: Account, most: number): MaybeText {
  const text = isChallenged(state) && !state.met && retold(reason, most);
  return text && `The model's reason: ${text}`;
}

/** `room` is the most notes that are given, and the most lines of the report. */
export function accountLines(
  { row, report }: Account,
  state: State,
  totals: Totals,
  room: number,
  width: number,
): MaybeText[] {
  const lead =
    row?.fate === "back" ? `Round ${row.round}, which was taken back, reported: ` : "The model's report: ";
  const text = retold(report, room * width - lead.length);
  return [text && lead + text, ...modelsNotes(state, totals, room, Math.ceil(room / 2) * width)];
}

/** Print mode writes the last reply to stdout. This goes before it, where that reply alone would mislead. */
export function beforeLastReply({ row: last }: State, { row, report, reason }: Account): string {
  const undone = row?.fate === "back" && (reason || row.round === last?.round);
  return joinTruthy(
    "",
    undone && `[Round ${row.round} was taken back, so the changes that it reports are not in the files.]\n`,
    reason && report && `${report}\n\n[Challenged, the model answered:]\n`,
  );
}
