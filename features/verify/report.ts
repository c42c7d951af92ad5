// What the user is told of the check and the scores.
import { type Ending, joinTruthy, type MaybeText, oneLine, type Options, type State } from "../../index.ts";
import { figureName } from "../options/table.ts";
import type { Totals } from "../rounds/ledger.ts";
import { mark } from "../rounds/results.ts";
import { remainingDoubts } from "./doubts.ts";
import { lastLines } from "./output.ts";
import { currentResult, isChallenged, isTimedOut, LATE_CHECK } from "./state.ts";

const withUnit = (score: number, { unit }: State): string => joinTruthy(" ", `${score}`, unit);

export function direction(options: Options): string {
  return joinTruthy(", ", figureName(options), `${options.minimize ? "lower" : "higher"} is better`);
}

/** Where the best comes from. One that no round of this start has set was measured on the files that it was given. */
export function bestOrigin({ best, base }: State): string {
  return best && best.round > 0 && best.round !== base ? `after round ${best.round}` : "the baseline";
}

export function checkStatus(check: NonNullable<State["check"]>): string {
  return joinTruthy("; ", `${mark(check.passed)} ${check.status}`, isTimedOut(check) && LATE_CHECK);
}

/** Lines of `/loop status`. */
export function checkFacts(state: State, { scores }: Totals): Record<string, MaybeText> {
  const { check, best, baseline, options, verdicts } = state;
  const named = figureName(options) ? ` (${direction(options)})` : "";
  return {
    "Last check":
      check &&
      joinTruthy(
        "; ",
        `${checkStatus(check)}, ${check.round ? `after round ${check.round}` : "at the start"}`,
        state.unchecked && "later work is unchecked",
      ),
    Baseline: baseline?.score !== undefined && withUnit(baseline.score, state),
    "Best score":
      best && `${withUnit(best.score, state)}, ${bestOrigin(state)}${named}  ${sparkline(scores)}`,
    Challenged: isChallenged(state) && state.doubts.join("\n"),
    "Last verdict": oneLine(verdicts.at(-1) ?? ""),
  };
}

/** A longer trend is sampled evenly, from its first score to its last. */
export function sparkline(scores: number[], width = 30): string {
  const length = Math.min(width, scores.length);
  const step = (scores.length - 1) / Math.max(1, length - 1);
  const shown = Array.from({ length }, (_, i) => scores[Math.round(i * step)] ?? 0);
  const low = Math.min(...shown);
  const range = Math.max(...shown) - low || 1;
  return shown.map((score) => "▁▂▃▄▅▆▇█"[Math.round((7 * (score - low)) / range)]).join("");
}

export function scoreTotals(state: State): string {
  const { best, formerBest, baseline, options } = state;
  return joinTruthy(
    "; ",
    best && !formerBest && `best ${best.score}, ${bestOrigin(state)} (${direction(options)})`,
    baseline?.score !== undefined &&
      (formerBest || best?.score !== baseline.score) &&
      `baseline ${withUnit(baseline.score, state)}`,
  );
}

/** What the ending says of the check. `room` is the most doubts, or lines of output, that it gives. */
export function checkEnding(state: State, ending: Ending, room: number): MaybeText[] {
  const result = currentResult(state);
  const { best, formerBest } = state;
  const early = ending === "done" && state.iteration === state.base && !state.changedOtherFiles;
  const checks = state.options.check && ending !== "paused";
  const red = checks && !state.unchecked && result?.passed === false;
  const doubts = ending === "paused" ? [] : remainingDoubts(state);
  // A doubt's further lines are the check's output, indented.
  const named = doubts.slice(0, room).map((doubt) => {
    const [sentence, ...output] = doubt.split("\n  ");
    return joinTruthy(
      "\n",
      sentence,
      room > 1 && output.length > 0 && lastLines(output.join("\n"), room - 1),
    );
  });
  return [
    checks && state.unchecked && "The last edits are unchecked, so it is not known whether the check passes.",
    formerBest &&
      `The best was ${formerBest.score}, ${bestOrigin({ ...state, best: formerBest })}, and the last check of those files read ${best?.score ?? "no score"}${state.green ? "" : " and failed"} (${direction(state.options)}).`,
    ending === "refused" &&
      `It has to print a line like "${figureName(state.options)}: 12.5". It ends with:\n${lastLines(state.output, room)}`,
    early && "The check passed before round 1. If it is only a guard and work remains, use --until-claimed.",
    doubts.length > 0 &&
      joinTruthy(
        "\n- ",
        "These doubts remain:",
        ...named,
        doubts.length > room && `${doubts.length - room} more: see /loop status`,
      ),
    red && `The check fails (${joinTruthy("; ", result.status, isTimedOut(result) && LATE_CHECK)}).`,
    red && !state.needs && result.output && lastLines(result.output, room),
  ];
}
