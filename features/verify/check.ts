// --check: runs it, and tells the user what is wrong with it.
import { type Host, joined, LINE, Loop, oneLine, type State } from "../../index.ts";
import { figureName, OPTIONS } from "../command/options.ts";
import { LONGEST_TIMER } from "../headless.ts";
import { own } from "../own.ts";
import { gistOf } from "../rounds/sameness.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { QUOTED } from "../text.ts";
import { Definition } from "./definition.ts";
import { doubtedPass } from "./doubts.ts";
import { scoreOf } from "./figures.ts";
import { excerpt, OUTPUT_CHARS, OutputReader } from "./output.ts";
import {
  closedEarly,
  mayHideItsPipe,
  mayPassByPipefail,
  PIPE_FAILURES,
  PIPE_MARK,
  withPipefail,
} from "./pipes.ts";
import { afterCheck, compare, purposeOf, worseOf } from "./ranking.ts";
import { direction, LATE_CHECK } from "./report.ts";
import { misreadScript } from "./scripts.ts";
import { runInShell } from "./shell.ts";
import { type CheckResult, isTimedOut } from "./state.ts";
import { isWatching } from "./watch.ts";

const BROKEN_CHECK: Record<string, string> = {
  "exit 126": "a program in it is not executable (chmod +x gives a script its run bit)",
  "exit 127": "a command in it was not found",
};

export async function measure(loop: Loop, state: State, signal: AbortSignal): Promise<Patch> {
  const began = Date.now();
  const first = await runCheck(loop, state, signal);
  const ms = Date.now() - began;
  const again = (): Promise<CheckResult> =>
    runCheck(loop, { ...state, unit: first.unit ?? state.unit }, signal);
  const result = needsConfirming(state, first) ? await confirmedScore(state, first, again) : first;
  const { display } = loop;
  display.warnOnce("check", result.warning);

  if (isBaseline(state) && result.score !== undefined) {
    const figure = joined(" ", `${result.score}`, result.unit, `(${direction(state.options)})`);
    display.say(`Baseline: ${figure}, read from "${oneLine(result.line ?? "", QUOTED)}"`);
  }
  const patch = afterCheck(state, result, Date.now(), ms);
  if (!patch.met) return patch;
  own(loop, Definition).look("user");
  return { ...patch, ...doubtedPass(patched(loop.store.state, patch), loop.ctx.cwd) };
}

/** Before an ending, makes the best what the files score now. The old figure is kept if it differs by more than --noise. */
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

/** Under --noise, no figure becomes the one to beat on a single reading. */
function needsConfirming(state: State, result: CheckResult): boolean {
  if (!state.options.noise || result.score === undefined) return false;
  return isBaseline(state) || Boolean(afterCheck(state, result, 0, 0).found?.best);
}

/** Of two readings that agree within --noise, the worse counts. If they do not, the middle one of three does. */
export async function confirmedScore(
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

/** One reading. Where `pipefail` may have decided it unseen, the command is also run without. */
async function runCheck(host: Host, state: State, signal: AbortSignal): Promise<CheckResult> {
  const { check = "" } = state.options;
  const result = await runCommand(host, state, withPipefail(check), signal);
  const withoutPipefail = (): Promise<CheckResult> => runCommand(host, state, check, signal);
  if (result.passed) return mayPassByPipefail(check) ? withoutPipefail() : result;
  const unexplained = /^exit \d+$/.test(result.status) && mayHideItsPipe(check);
  return unexplained && (await withoutPipefail()).passed ? explained(result, PIPE_FAILURES.earlier) : result;
}

function explained(result: CheckResult, cause: { status: string; warning: string }): CheckResult {
  const warning = joined("\n", result.warning, cause.warning);
  return { ...result, status: `${result.status}, ${cause.status}`, warning };
}

async function runCommand(
  host: Host,
  state: State,
  command: string,
  signal: AbortSignal,
): Promise<CheckResult> {
  const { options, iteration, best } = state;
  const { check = "", "check-timeout": allowed = OPTIONS["check-timeout"].default } = options;
  const misread = misreadScript(check, host.ctx.cwd);
  if (misread) {
    const status = `not run: ${misread}`;
    return { passed: false, status, output: "", warning: `The check itself is broken: ${status}.` };
  }
  const name = figureName(options);
  const reader = new OutputReader(name);
  const variables = `export LOOP_ROUND=${iteration}; ${best ? `export LOOP_BEST=${best.score}` : "unset LOOP_BEST"}`;
  const timeout = Math.min(allowed, LONGEST_TIMER);
  let pipeFailed = false;
  const onText = (text: string): void => {
    pipeFailed ||= text.includes(PIPE_MARK);
    reader.add(text.replaceAll(PIPE_MARK, ""));
  };
  const status = await runInShell(host, variables, command, { onText, signal, timeout });
  signal.throwIfAborted();
  const { output, sighting, tests } = reader.end();
  const [passed, reading] = [status === "exit 0", sighting && scoreOf(sighting, state.unit)];
  const warning = joined(
    "\n",
    BROKEN_CHECK[status] &&
      `The check itself is broken (${status}): ${BROKEN_CHECK[status]}. ${oneLine(output.slice(-LINE))}`,
    isTimedOut({ status }) && `The check ${status}, which counts as a failure. ${LATE_CHECK}.`,
    reading?.warning,
    name && passed && !sighting && `The check printed no line like "${name}: 12.5", so there is no score.`,
  );
  // A check that prints nothing does not show whether its failure is the same.
  const failure = passed || !output ? "" : gistOf(output);
  const result = {
    passed,
    status,
    output: excerpt(output, OUTPUT_CHARS),
    failure,
    tests,
    ...reading,
    warning,
  };
  if (closedEarly(check, status, output)) return explained(result, PIPE_FAILURES.closed);
  return pipeFailed && !passed ? explained(result, PIPE_FAILURES.earlier) : result;
}
