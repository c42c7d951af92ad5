// --check: takes as many readings as a result needs, and stores it.
import { isOver, joinTruthy, Loop, oneLine, type State, withHint } from "../../index.ts";
import { endsOnClaim } from "../options/table.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { service } from "../util/service.ts";
import { QUOTED } from "../util/text.ts";
import { firstChallenge } from "./challenge.ts";
import { wouldEnd } from "./claims.ts";
import { findDoubts } from "./doubts.ts";
import { afterCheck, compare, purposeOf, worseOf } from "./ranking.ts";
import { runCheck } from "./reading.ts";
import { direction } from "./report.ts";
import { Reviewer } from "./reviewer.ts";
import type { CheckResult } from "./state.ts";
import { Trials } from "./trial.ts";
import { isWatching } from "./watch.ts";

export async function measure(loop: Loop, state: State, signal: AbortSignal): Promise<Patch> {
  const began = Date.now();
  const first = await runCheck(loop, state, signal);
  const ms = Date.now() - began;
  const again = (): Promise<CheckResult> =>
    runCheck(loop, { ...state, unit: first.unit ?? state.unit }, signal);
  const scored = needsConfirming(state, first) ? await confirmedScore(state, first, again) : first;
  const { trial, afterwards } = wouldMeet(state, scored) ? await service(loop, Trials).run(signal) : {};
  // A pass that would end the loop although no file has changed may be a flaky one.
  const mayBeLucky = trial && !afterwards && (!isOver(state.outcome) || state.found.files === 0);
  const last = mayBeLucky ? await again() : afterwards;
  const result = last && (mayBeLucky || !last.passed) ? worseOf(state.options, scored, last) : scored;
  const { display } = loop;
  display.warnOnce("check", result.warning);

  if (isBaseline(state) && result.score !== undefined) {
    const figure = joinTruthy(" ", `${result.score}`, result.unit, `(${direction(state.options)})`);
    display.say(`Baseline: ${figure}, read from "${oneLine(result.line ?? "", QUOTED)}"`);
  }
  if (state.options["until-claimed"] && !state.baseline && !state.open && !result.passed)
    display.warn(
      "The check fails before round 1. Under --until-claimed, no claim ends the loop until it passes.",
    );
  // A look during the trial may have found that the user has changed their tests, which are then counted anew.
  const { testsAtStart, testsCounted } = loop.store.state;
  const patch = afterCheck({ ...state, testsAtStart, testsCounted }, result, Date.now(), ms);
  if (!trial) return patch;
  const tried = { ...patch, trial, found: { ...patch.found, tried: true } };
  return patch.met
    ? { ...tried, ...(await confirmed(loop, patched(loop.store.state, tried), signal)) }
    : tried;
}

function wouldMeet(state: State, result: CheckResult): boolean {
  const after = patched(state, afterCheck(state, result, 0, 0));
  return isOver(state.outcome) ? wouldEnd(after) : after.met;
}

/** A pass outside a round ends the loop only on the same terms as one that follows a round. */
async function confirmed(loop: Loop, state: State, signal: AbortSignal): Promise<Patch> {
  const doubts = await findDoubts(loop, state, state.trial ?? undefined);
  if (doubts.doubtCount > 0) {
    const challenge = state.challenge ?? firstChallenge(doubts.doubtCount);
    const claimStands = state.claimStands && doubts.claimStands;
    return { ...doubts, claimStands, challenge, met: false, hints: withHint(state, "doubts").hints };
  }
  if (!state.options.review || !endsOnClaim(state.options)) return doubts;
  const { found, ...review } = await service(loop, Reviewer).review(state, signal);
  if (found?.verdict === "PASS") return { ...doubts, ...review };
  const hints = state.hints.filter((hint) => hint !== "doubts");
  const hint = found?.verdict?.startsWith("FAIL") ? "reviewed" : "unconfirmed";
  return { ...doubts, ...review, met: false, hints: [...hints, hint] };
}

/**
 * Before an ending, measures what the files score now, and makes that the best. The former figure is kept for the
 * report if it differs by more than --noise.
 */
export async function measureBestAgain(loop: Loop, state: State, signal: AbortSignal): Promise<Patch> {
  const { options, best } = state;
  const read = (): Promise<CheckResult> => runCheck(loop, state, signal);
  const differs = ({ passed, score }: CheckResult): boolean =>
    passed !== state.green || score === undefined || compare(options, score, best?.score ?? score) !== 0;
  const first = await read();
  const result = options.noise && differs(first) ? await confirmedScore(state, first, read) : first;
  const done = { finalCheckDone: true, takenBackSinceBest: false };
  if (!best || !differs(result)) return done;
  const { passed, status, output, score } = result;
  return {
    ...done,
    formerBest: best,
    best: score === undefined ? null : { ...best, score },
    green: passed,
    standing: { passed, status, output },
    remeasure: state.remeasure || score === undefined,
  };
}

function isBaseline(state: State): boolean {
  return purposeOf(state) === "best" && (state.remeasure || !state.baseline) && !isWatching(state);
}

/** Whether this score needs a second reading. Under --noise, no figure becomes the one to beat on a single one. */
function needsConfirming(state: State, result: CheckResult): boolean {
  if (!state.options.noise || result.score === undefined) return false;
  return isBaseline(state) || Boolean(afterCheck(state, result, 0, 0).found?.best);
}

/** Of two readings that agree within --noise, the worse counts. If they do not, the middle one of three does. */
async function confirmedScore(
  { options }: Pick<State, "options">,
  first: CheckResult,
  readAgain: () => Promise<CheckResult>,
): Promise<CheckResult> {
  const isLikeFirst = ({ passed, score }: CheckResult): boolean =>
    passed === first.passed && score !== undefined;
  const second = await readAgain();
  if (!isLikeFirst(second) || compare(options, Number(second.score), Number(first.score)) === 0)
    return worseOf(options, first, second);
  const third = await readAgain();
  if (!isLikeFirst(third)) return worseOf(options, first, third);
  return [first, second, third].toSorted((a, b) => Number(a.score) - Number(b.score))[1] ?? first;
}
