// What the package stores of every round, beyond what the plain loop does.
import { Type } from "typebox";
import {
  clip,
  Count,
  defined,
  field,
  type Fields,
  Flag,
  Real,
  type State,
  type StateOf,
  Text,
} from "../../index.ts";
import { SUBJECT } from "../util/text.ts";

/** What the package adds to a round's outcome. A round that the lone file has ended has none of these fields. */
export const MORE_OUTCOME = {
  claim: Type.Enum(["done", "blocked", "unclear"]),
  needs: Text, // What the model said that it is blocked by.
  seconds: Real,
  cost: Real,
  edited: Count, // Files that Pi's own edit tools wrote: all that is known without asking the working tree.
  report: Text, // The line of the last reply that says what was done.
  work: Text, // A hash of each call and its result.
  repeated: Flag, // Recent rounds had all of those calls and results too.
  sameEdits: Flag, // The round called an edit tool, and recent rounds made all of those calls too.
  copied: Flag, // A recent round had a reply like this one.
};

export const Fate = Type.Enum(["kept", "back"]);
export const FATES = { kept: "kept", back: "taken back" };

export const ROUND_FINDINGS = {
  counted: Flag, // The loop has tried to find out the next three fields from the working tree.
  files: Count, // How many files the round changed.
  names: Text, // Their names.
  deleted: Text, // The names of those that it deleted.
  fate: Fate, // Whether the round's work is to be kept or taken back. In a row: whether it was.
  unfinished: Flag, // A limit or a stop has cut the round short.
  answers: Flag, // The round has answered a challenge.
  unguarded: Flag, // The loop had to end although a task that guards this round kept failing.
};
/** What the tasks after a round find out about it. Most are due while their field is missing. */
export interface Findings extends Partial<Fields<typeof ROUND_FINDINGS>> {}

export const ROW = { round: Count, seconds: Real, cost: Real, report: Text, work: Text };
/** A judged round. The table, the log and the handover are all made from it. */
export interface Row extends Fields<typeof ROW>, Findings {
  at?: number; // When it was judged: the time of its entry.
}

export const ROUND_FIELDS = {
  stoppedWhileDown: field(Flag, "command"), // The user has stopped the loop while no Pi was running it.
  wipe: field(Flag, "start"), // A handover goes before the coming instruction.
  toolless: field(Count, "start"), // Rounds in a row without a tool call.
  needs: field(Text, "start"), // What the model said in the last round that it is blocked by.
  blockedFor: field(Count, "start"), // Rounds in a row that reported a block.
  productive: field(Count, "start"), // Rounds that changed a file or set a best.
  interventions: field(Type.Record(Text, Count), "start"), // How often each hint that has `counts` was given.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof ROUND_FIELDS> {
    found: Findings; // Filled by tasks, from the end of a round's run until it is judged.
    row: Row | null; // The last round that was judged.
  }
  interface Outcome extends Partial<Fields<typeof MORE_OUTCOME>> {}
  interface RoundResult extends Findings {}
  interface HintRow {
    afterHandover?: true;
    aboutGoal?: true; // The hint is dropped when the goal or the check changes.
    wait?: (state: State) => number; // The seconds to wait before an instruction with this hint goes out.
    counts?: string; // `/loop status` counts the hint under this name.
  }
}

/** New values for some fields. `found` adds to what is known of the round. */
export type Patch = Partial<State>;

export function patched(state: State, patch: Patch): State {
  return { ...state, ...patch, found: defined({ ...state.found, ...patch.found }) };
}

export const isPaused = ({ phase, stopped }: State): boolean => phase === "off" && stopped === "paused";

export function reportLine({ outcome, found: { names } }: State): string {
  return outcome?.report || (names ? clip(`Change ${names}`, SUBJECT) : "");
}
