// The stored format: the fields of all features, and which of them a record holds.
import { Type } from "typebox";
import { field, FIELDS, formatOf, orNull, OUTCOME, type State } from "../../index.ts";
import { RECORD_FIELDS } from "../changes/state.ts";
import { GIT_FIELDS, GIT_FINDINGS } from "../git/state.ts";
import { OPTION_ROWS } from "../options/table.ts";
import { MORE_OUTCOME, ROUND_FIELDS, ROUND_FINDINGS, ROW } from "../rounds/state.ts";
import { LOAN_FIELDS } from "../unstick/borrowed-model.ts";
import { UNSTICK_FIELDS } from "../unstick/escalation.ts";
import { VERIFY_FIELDS, VERIFY_FINDINGS } from "../verify/state.ts";
import { isWatching } from "../verify/watch.ts";
import { CHANGES_FIELDS } from "./changes.ts";
import { COMPACTION_FIELDS } from "./compaction.ts";

const optional = (fields: Type.TProperties): Type.TProperties => Type.Partial(Type.Object(fields)).properties;
const FINDINGS = optional({ ...ROUND_FINDINGS, ...VERIFY_FINDINGS, ...GIT_FINDINGS });
const OPTION_TYPES = Object.fromEntries(OPTION_ROWS.map(([name, { kind }]) => [name, kind.stored]));

export const STORED = formatOf({
  ...FIELDS,
  ...ROUND_FIELDS,
  ...LOAN_FIELDS,
  ...RECORD_FIELDS,
  ...CHANGES_FIELDS,
  ...COMPACTION_FIELDS,
  ...VERIFY_FIELDS,
  ...GIT_FIELDS,
  ...UNSTICK_FIELDS,
  options: { ...FIELDS.options, type: Type.Object(optional(OPTION_TYPES)) },
  outcome: { ...FIELDS.outcome, type: orNull(Type.Object({ ...OUTCOME, ...optional(MORE_OUTCOME) })) },
  found: field(Type.Object(FINDINGS), "try", "round"),
  row: field(orNull(Type.Object({ ...ROW, ...FINDINGS })), "start"),
});
export const INITIAL = STORED.initial;

/** Fields that make one line of the transcript, so a record holds all or none. */
const DRAWN_TOGETHER: (keyof State)[][] = [
  ["check", "output", "checked"],
  ["reviewedRound", "verdicts"],
];

/** The record to store for a change of the state. A loop that only watches a green check stores none. */
export function recordFor(change: Partial<State>, before: State, after: State): Partial<State> | undefined {
  if (isWatching(before) && isWatching(after) && !change.owner) return undefined;
  const drawn = DRAWN_TOGETHER.filter((group) => group.some((key) => change[key]));
  return { ...change, ...Object.fromEntries(drawn.flat().map((key) => [key, after[key]])) };
}
