// What a check's result counts for: the baseline, a round's rank, and the best.
import type { Static } from "typebox";
import { defined, isOver, type Options, type State } from "../../index.ts";
import { figureName, keepsBest } from "../options/table.ts";
import { type Progress, progressOf } from "../rounds/progress.ts";
import type { Patch } from "../rounds/state.ts";
import { claimHolds, isMet } from "./claims.ts";
import { type CheckResult, isTimedOut, Reading } from "./state.ts";

/** Positive if `score` is better than `other` by more than --noise, negative if worse, or else 0. */
export function compare({ minimize, noise = "0" }: Options, score: number, other: number): number {
  const least = Number.parseFloat(noise) * (noise.endsWith("%") ? Math.abs(other) / 100 : 1);
  const gain = minimize ? other - score : score - other;
  return Math.abs(gain) < least * (1 - 1e-9) ? 0 : Math.sign(gain);
}

/**
 * Whether a result is better than the best. A pass outranks a failure, whatever the scores. With no figure to beat, a
 * tie is enough.
 */
function outranksBest(state: State, { passed, score }: CheckResult): boolean {
  const { best, green, options } = state;
  const attempts = keepsBest(options);
  if (passed !== green && (best || attempts)) return passed;
  return !best || (score !== undefined && compare(options, score, best.score) > 0);
}

function asBest(state: State, { passed, score }: Static<typeof Reading>): Patch {
  if (score === undefined) return keepsBest(state.options) ? { best: null, green: passed } : {};
  const same = state.best?.score === score && state.green === passed;
  return same ? {} : { best: { score, round: state.iteration }, green: passed };
}

/**
 * What a run of the check is for: the round that has just ended, measuring the best version, or only refreshing the
 * verdict.
 */
export function purposeOf(state: State): "round" | "best" | "again" {
  const { options, remeasure, check, checked, open } = state;
  const attempts = keepsBest(options);
  if (isOver(state.outcome)) return remeasure && attempts && progressOf(state).pending ? "best" : "round";
  return remeasure || !check || !(attempts || checked || open) ? "best" : "again";
}

/**
 * Whether a round's score is ignored. One that changed no file can only have been lucky or unlucky, except under
 * --watch, where the score changes by itself.
 */
function movesNoFigure({ options, found }: State): boolean {
  return found.files === 0 && (keepsBest(options) || !options.watch);
}

/** What the result of a check changes. The best and "met" of a round wait until it is judged. */
export function afterCheck(state: State, result: CheckResult, at: number, ms: number): Patch {
  const { options, scored, check: last } = state;
  const { passed, status, output, score } = result;
  const [purpose, attempts] = [purposeOf(state), keepsBest(options)];
  const seen = {
    output,
    unit: result.unit ?? state.unit,
    lastFailure: result.failure ?? "",
    failures: passed ? [] : recentFailures(state),
    unchecked: "" as const,
    tests: result.tests ?? null,
    testsAtStart: state.testsAtStart ?? (state.testsCounted ? null : (result.tests ?? null)),
    testsCounted: true,
  };
  const outside = {
    ...seen,
    standing: null,
    met:
      Boolean(options["until-done"] || (options["until-claimed"] && state.claimStands)) &&
      passed &&
      !isOver(state.outcome),
  };
  if (purpose === "again" && last) {
    // Under --watch a result can change by itself. Anywhere else, another result for the same files may be an accident.
    const moves = attempts && (options.watch ? passed !== state.green : !state.best && score !== undefined);
    const baseline = state.baseline ?? defined({ passed, score: attempts ? state.best?.score : score });
    const refreshed = { check: { ...last, passed, status }, checked: { at, ms, again: true } };
    return { ...outside, ...refreshed, baseline, ...(moves ? asBest(state, result) : {}) };
  }

  const other = attempts ? state.best?.score : (scored ?? last)?.score;
  const difference = Number(score) - Number(other);
  const change = Number.isFinite(difference) ? Number(difference.toPrecision(6)) : undefined;
  const measured = {
    check: defined({ round: state.iteration, passed, status, score }),
    checked: defined({ at, ms, change }),
    scored:
      score === undefined || (purpose === "round" && scored && movesNoFigure(state))
        ? scored
        : { score, passed },
  };
  if (purpose === "round") return { ...seen, ...measured, ...ranked(state, result, measured.checked) };
  // Nothing can go back past the files that the loop was given, so they are the ones to beat.
  const best = attempts || state.remeasure || outranksBest(state, result) ? asBest(state, result) : {};
  const figureless = Boolean(attempts && figureName(options) && !last && passed && score === undefined);
  const baseline = state.baseline ?? defined({ passed, score });
  return {
    ...outside,
    ...measured,
    ...best,
    baseline,
    figureless,
    remeasure: false,
    takenBackSinceBest: false,
  };
}

const RECENT_FAILURES = 5;

function recentFailures({ failures, lastFailure }: State): string[] {
  return [...failures.filter((failure) => failure !== lastFailure), lastFailure]
    .filter(Boolean)
    .slice(-RECENT_FAILURES);
}

/** How a round stands against the best. */
function ranked(state: State, result: CheckResult, checked: NonNullable<State["checked"]>): Patch {
  const { options, found, scored, check: last } = state;
  const { passed, score } = result;
  const attempts = keepsBest(options);
  const unmoved = movesNoFigure(state);
  const ahead =
    outranksBest(state, result) && !(unmoved && (attempts || (state.best && passed === state.green)));
  const fate = attempts && found.files && progressOf(state).pending ? (ahead ? "kept" : "back") : undefined;
  const other = attempts ? state.best?.score : (scored ?? last)?.score;
  const wasRed = (scored ?? last)?.passed === false;
  const worse = !unmoved && score !== undefined && other !== undefined && compare(options, score, other) < 0;
  const better = score !== undefined && other !== undefined && compare(options, score, other) > 0;
  // An output that is the same but for its timings may hold a better score.
  const failure = !better && !state.standing && result.failure;
  const standing = last && { passed: last.passed, status: last.status, output: state.output };
  return {
    checked: fate ? { ...checked, pending: true } : checked,
    standing: fate ? (state.standing ?? standing) : null,
    found: {
      passed,
      timedOut: isTimedOut(result) || undefined,
      score,
      fate,
      best: (ahead && Boolean(asBest(state, result).best)) || undefined,
      sameFailure: Boolean(failure && failure === state.lastFailure) || undefined,
      oldFailure:
        Boolean(failure && failure !== state.lastFailure && state.failures.includes(failure)) || undefined,
      dropped: worse && !(passed && wasRed),
      mended: (ahead && passed && (state.standing ?? last)?.passed === false) || undefined,
    },
  };
}

export function worseOf(options: Options, first: CheckResult, second: CheckResult): CheckResult {
  if (first.passed !== second.passed) return first.passed ? second : first;
  if (first.score === undefined || second.score === undefined) return second;
  return compare({ minimize: options.minimize }, second.score, first.score) < 0 ? second : first;
}

/** Lets a judged round set the best or meet the goal. That waits until now, when its files are known to be in place. */
export function judgeResults(before: State, { row }: State, { gained, undone, satisfied }: Progress): Patch {
  const { found, checked } = before;
  const { passed, timedOut: late, score, reviewCost = 0 } = found;
  const counts = !undone && !found.unguarded;
  const kept = counts && found.fate === "kept";
  const fate = undone ? "back" : kept ? "kept" : undefined;
  const results = { passed, timedOut: late, score, best: (counts && found.best) || undefined, fate } as const;
  return {
    ...(passed !== undefined && (kept || results.best) ? asBest(before, { passed, score }) : {}),
    row: row && defined({ ...row, ...results, cost: row.cost + reviewCost }),
    checked: checked?.pending ? defined({ ...checked, pending: undefined, fate }) : checked,
    takenBackSinceBest: undone || (before.takenBackSinceBest && !kept),
    standing: undone ? before.standing : null,
    met: counts && isMet(before),
    failingFor:
      found.sameFailure || found.oldFailure ? before.failingFor + 1 : Number(Boolean(before.lastFailure)),
    refusedClaims: before.refusedClaims + Number(claimHolds(before) && (found.verdict ?? "PASS") !== "PASS"),
    unchecked: before.unchecked === "round" && (undone || found.files === 0) ? "" : before.unchecked,
    flat: gained || satisfied || (counts && found.mended) ? 0 : before.flat + 1,
  };
}
