// Who may be changing the files now. It is stored, so that it holds after a crash.
import { Type } from "typebox";
import { field, Flag, orNull, type State, type StateOf, Text } from "../../index.ts";
import { countsFiles } from "../options/table.ts";
import { HeadMark } from "./moves.ts";

/** A change is unknown if it may be the user's, and may be that of a process which the model has left running. */
export type Author = "model" | "user" | "unknown";

export const RECORD_FIELDS = {
  stamped: field(Flag, "start"), // The record has taken its first look.
  /** No tool has run since the latest look, except on the files in `writing`. It is cleared before a call begins. */
  betweenCalls: field(Flag, "start"),
  writing: field(Type.Array(Text), "start"), // The files that running calls of `edit` and `write` have named.
  /** Since the latest look, a process of the model's may have run, or a call that the loop did not watch. */
  unwatched: field(Flag, "start"),
  headMark: field(orNull(HeadMark), "start"), // The moves of HEAD up to here have been given their author.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof RECORD_FIELDS> {}
}

export const isAnyCallOpen = ({ betweenCalls, writing }: State): boolean =>
  !betweenCalls || writing.length > 0;

/** Whose the changes since the latest look are. */
export function authorNow({ betweenCalls, unwatched }: State): Author {
  if (!betweenCalls) return "model";
  return unwatched ? "unknown" : "user";
}

/**
 * Whether the loop looks at the files around each tool call. A plain loop does so only once its rounds seem idle: one
 * that repeats its calls may still get work done, and must not be slowed down.
 */
export function watchesCalls({ options, idle, toolless, needs }: State): boolean {
  return countsFiles(options) || (idle > 0 && toolless === 0 && !needs);
}
