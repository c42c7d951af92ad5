// LOOP_NOTE: what the model wants the user to see. The code calls it a remark, as a note goes to the model.
import { joined, oneLine, type Part } from "../../index.ts";
import { LONGEST_REPORT } from "../text.ts";
import { proseLines } from "./replies.ts";

export const ASK_FOR_REMARKS =
  "Start a line with LOOP_NOTE: for an assumption, finding or question that the user must see.";
const REMARK =
  /^\s*(?:(?:[-*+•]|\d+[.)]|#+) +)?[*_`]{0,3}LOOP_NOTE(?!_?[^\W_])[*_`]{0,3}[\s:—–-]*(?:[*_`]{1,3}(?!\S))?(.*)/;

export interface Remark {
  round: number;
  text: string;
}

/** A marker with nothing after it introduces the next line. */
export function remarksIn(reply: string): string[] {
  const lines = reply.includes("LOOP_NOTE") ? proseLines(reply) : [];
  return lines.flatMap((line, i) => {
    const text = REMARK.exec(line)?.[1]?.trim();
    if (text === undefined) return [];
    const below = lines[i + 1] ?? "";
    return oneLine(text || (below.includes("LOOP_") ? "" : below), LONGEST_REPORT) || [];
  });
}

export function remarkLines(remarks: Remark[]): string[] {
  return remarks.map(({ round, text }) => `- Round ${round}: ${text}`);
}

export function remarksText(remarks: Remark[]): Part {
  return remarks.length > 0 && joined("\n", "The model's notes:", ...remarkLines(remarks));
}
