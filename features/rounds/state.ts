// What the package stores of every round, beyond what the plain loop does.
import { Type } from "typebox";
import { clip, Count, defined, field, type Fields, Flag, Real, type State, Text } from "../../index.ts";
import { SUBJECT } from "../util/text.ts";

/** A round that the lone file has ended has none of these. */
export const MORE_OUTCOME = {
  claim: Type.Enum(["done", "blocked", "unclear"]),
  needs: Text, // What it said that it is blocked by.
  seconds: Real,
  cost: Real,
  edited: Count, // Files that Pi's own edit tools wrote: all that is known without asking the working tree.
  report: Text, // The line of the last reply that says what was done.
  work: Text, // A hash of each call and its result.
  repeated: Flag, // Recent rounds had all of those too.
  sameEdits: Flag, // Recent rounds had all of its calls to an edit tool, and there was one.
  copied: Flag, // A recent round had a reply like this one.
};

export const Fate = Type.Enum(["kept", "back"]);
export const FATES = { kept: "kept", back: "taken back" };

export const ROUND_FINDINGS = {
  counted: Flag, // The working tree has been asked for the next three.
  files: Count, // How many files the round changed.
  names: Text, // Their names.
  deleted: Text, // The names of those that it deleted.
  fate: Fate, // What is to become of work that is on trial. In a row: what has become of it.
  unfinished: Flag, // A limit or a stop has cut it short.
  unguarded: Flag, // The loop had to end although a task that the round was owed kept failing.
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
    aboutGoal?: true; // A new goal or another check drops it.
    wait?: (state: State) => number; // Seconds before it goes out.
    counts?: string; // `/loop status` counts it by this name.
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
