// LOOP_NOTE: the notes in which the model tells the user what they must see.
import { clip, joinTruthy, type MaybeText, oneLine, type State } from "../../index.ts";
import { LONGEST_REPORT } from "../util/text.ts";
import { proseLines } from "./replies.ts";

export const ASK_FOR_NOTES =
  "Start a line with LOOP_NOTE: for an assumption, finding or question that the user must see.";
const NOTE =
  /^\s*(?:(?:[-*+•]|\d+[.)]|#+) +)?[*_`]{0,3}LOOP_NOTE(?!_?[^\W_])[*_`]{0,3}[\s:—–-]*(?:[*_`]{1,3}(?!\S))?(.*)/;

export interface Note {
  round: number;
  text: string;
}

const LIST_ITEM = /^(\s*)(?:[-*+•]|\d+[.)]) /;

/**
 * The list that belongs to a note's line: one that follows a colon or comes directly after the line, and is not the
 * rest of a list that the line itself is in.
 */
function listBelow(lines: string[], at: number, reply: string): string[] {
  const [lead = "", first = ""] = [lines[at], lines[at + 1]];
  const isIntroduced =
    /[:：][\s*_`]*$/.test(lead) || ["\n", "\r\n"].some((end) => reply.includes(lead + end + first));
  const depth = LIST_ITEM.exec(lead)?.[1]?.length ?? -1;
  const belongs = (line: string): boolean => !line.includes("LOOP_") && line.search(/\S/) > depth;
  const list: string[] = [];
  for (let i = at + 1; isIntroduced && belongs(lines[i] ?? ""); i++) {
    const line = lines[i] ?? "";
    if (!LIST_ITEM.test(line) && !(list.length > 0 && /^\s/.test(line))) break;
    list.push(oneLine(line, LONGEST_REPORT));
  }
  return list;
}

/** The notes in a reply. A marker with nothing after it introduces the next line. */
export function notesIn(reply: string): string[] {
  const lines = reply.includes("LOOP_NOTE") ? proseLines(reply) : [];
  return lines.flatMap((line, i) => {
    const text = NOTE.exec(line)?.[1]?.trim();
    if (text === undefined) return [];
    const [list, below = ""] = [listBelow(lines, i, reply), lines[i + 1]];
    const lead = oneLine(text || (list.length > 0 || below.includes("LOOP_") ? "" : below), LONGEST_REPORT);
    return clip(joinTruthy("\n", lead, ...list), LONGEST_REPORT) || [];
  });
}

export function noteLines(notes: Note[]): string[] {
  return notes.map(({ round, text }) => `- Round ${round}: ${text.replaceAll("\n", "\n  ")}`);
}

/** The latest notes, and the latest blocks that the model has left by turning to other work. Each is cut to `each` characters. */
export function modelsNotes(
  { needs }: State,
  { notes, blocks }: { notes: Note[]; blocks: Note[] },
  most: number,
  each = Infinity,
): MaybeText[] {
  const latest = (title: string, all: Note[]): MaybeText => {
    const more = all.length > most ? ` (${most} of ${all.length}; /loop status all has all)` : "";
    const lines = noteLines(all.slice(-most)).map((line) => clip(line, each));
    return all.length > 0 && joinTruthy("\n", `${title}${more}:`, ...lines);
  };
  return [
    latest("The model's notes", notes),
    latest(
      "Earlier, the model was blocked by",
      blocks.filter(({ text }) => text !== needs),
    ),
  ];
}
