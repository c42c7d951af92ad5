// What an accepted `/loop` does to the state.
import { begunAnew, defined, type Lifetime, type Options, type State } from "../../index.ts";
import { keepsBest } from "../options/table.ts";
import { progressOf } from "../rounds/progress.ts";
import { isPaused, patched } from "../rounds/state.ts";
import { HINTS } from "./hints.ts";
import { STORED } from "./stored.ts";

/** Whether `/loop` grants the limits anew. It does only for a loop that was off, and not paused. */
export const startsAnew = (state: State): boolean => state.phase === "off" && !isPaused(state);

/** The lifetimes that this command ends, apart from those of a new start. */
function endedBy(before: State, goal: string, options: Options): Lifetime[] {
  const measures = ["check", "minimize", "maximize"] as const;
  const newCheck = before.figureless || measures.some((name) => options[name] !== before.options[name]);
  const newGoal = goal !== before.goal;
  const ended: Lifetime[] = ["command"];
  if (newCheck) ended.push("check");
  if (newCheck || newGoal) ended.push("terms");
  if (before.phase === "off" && (before.stopped === "done" || newGoal)) ended.push("goal");
  return ended;
}

export function turnedOn(before: State, goal: string, options: Options, now: number): State {
  const ended = endedBy(before, goal, options);
  const kept = startsAnew(before) ? begunAnew(before, STORED, now) : before;
  const state: State = { ...kept, ...STORED.resetsAt(...ended), phase: "running", goal, options };
  const newCheck = ended.includes("check");
  const unranked = { passed: undefined, score: undefined, best: undefined, fate: undefined };
  return patched(state, {
    remeasure: state.remeasure || (keepsBest(options) && (newCheck || !keepsBest(before.options))),
    gathered:
      state.gathered &&
      (["file", "allow", "protect"] as const).every((name) => options[name] === before.options[name]),
    hints: state.hints.filter((hint) => !(ended.includes("terms") && HINTS[hint]?.aboutGoal)),
    // The open round's claim was about the old goal, and its result came from the old check.
    outcome:
      goal !== before.goal && state.outcome ? defined({ ...state.outcome, claim: undefined }) : state.outcome,
    found: newCheck && !progressOf(state).undone ? unranked : {},
  });
}
