// What the user is told of the check and the scores.
import { type Ending, joinTruthy, type MaybeText, oneLine, type Options, type State } from "../../index.ts";
import { figureName } from "../options/table.ts";
import type { Totals } from "../rounds/ledger.ts";
import { mark } from "../rounds/results.ts";
import { isChallenged, remainingDoubts } from "./doubts.ts";
import { lastLines } from "./output.ts";
import { currentResult, isTimedOut, LATE_CHECK } from "./state.ts";

const withUnit = (score: number, { unit }: State): string => joinTruthy(" ", `${score}`, unit);

export function direction(options: Options): string {
  return joinTruthy(", ", figureName(options), `${options.minimize ? "lower" : "higher"} is better`);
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
        `${checkStatus(check)}, after round ${check.round}`,
        state.unchecked && "later work is unchecked",
      ),
    Baseline: baseline?.score !== undefined && withUnit(baseline.score, state),
    "Best score":
      best && `${withUnit(best.score, state)} after round ${best.round}${named}  ${sparkline(scores)}`,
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
    best && !formerBest && `best ${best.score} after round ${best.round} (${direction(options)})`,
    best && formerBest && `the files score ${best.score} now (${direction(options)})`,
    baseline?.score !== undefined && `baseline ${withUnit(baseline.score, state)}`,
  );
}

export function checkEnding(state: State, ending: Ending): MaybeText[] {
  const result = currentResult(state);
  const { best, formerBest } = state;
  const early = ending === "done" && state.iteration === state.base;
  const checks = state.options.check && ending !== "paused";
  const red = checks && !state.unchecked && result?.passed === false;
  const doubts = ending === "paused" ? [] : remainingDoubts(state);
  return [
    checks && state.unchecked && "The last edits are unchecked, so it is not known whether the check passes.",
    formerBest &&
      `The best was ${formerBest.score} after round ${formerBest.round}, but the files now give ${best?.score ?? "no score"}${state.green ? "" : " and fail the check"}. A take-back leaves ignored files, such as node_modules, as the round made them.`,
    ending === "refused" &&
      `It has to print a line like "${figureName(state.options)}: 12.5". It ends with:\n${lastLines(state.output)}`,
    early && "The check passed before round 1. If it is only a guard and work remains, use --until-claimed.",
    doubts.length > 0 && joinTruthy("\n- ", "These doubts remain:", ...doubts),
    red && `The check fails (${joinTruthy("; ", result.status, isTimedOut(result) && LATE_CHECK)}).`,
    red && result.output && lastLines(result.output),
  ];
}
