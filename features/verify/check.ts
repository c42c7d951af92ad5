// --check: runs it, and tells the user what is wrong with it.
import { type Host, joined, LINE, Loop, oneLine, type Options, type State } from "../../index.ts";
import { figureName, OPTIONS } from "../command/options.ts";
import { LONGEST_TIMER } from "../headless.ts";
import { gistOf } from "../rounds/sameness.ts";
import type { Patch } from "../rounds/state.ts";
import { QUOTED } from "../text.ts";
import { scoreOf } from "./figures.ts";
import { excerpt, OUTPUT_CHARS, OutputReader } from "./output.ts";
import { afterCheck, compare, purposeOf, scoreOfSameFiles, worseOf } from "./ranking.ts";
import { direction, LATE_CHECK } from "./report.ts";
import { misreadScript, pipeWarning } from "./scripts.ts";
import { runInShell } from "./shell.ts";
import { type CheckResult, isTimedOut } from "./state.ts";
import { isWatching } from "./watch.ts";

const BROKEN_CHECK: Record<string, string> = {
  "exit 126": "a program in it is not executable (chmod +x gives a script its run bit)",
  "exit 127": "a command in it was not found",
};

export function admitCheck({ display }: Loop, options: Options): void {
  const pipe = pipeWarning(options.check);
  if (pipe) display.warn(pipe);
  display.warnOnce("check");
}

/** Under --noise, a would-be best is measured once more, and the worse reading counts. */
export async function measure(loop: Loop, state: State, signal: AbortSignal): Promise<Patch> {
  const began = Date.now();
  let result = await runCheck(loop, state, signal);
  const ms = Date.now() - began;
  if (state.options.noise && afterCheck(state, result, 0, 0).found?.best) {
    signal.throwIfAborted();
    const second = await runCheck(loop, { ...state, unit: result.unit ?? state.unit }, signal);
    warnOfSpread(loop, state, result.score, second.score);
    result = worseOf(state.options, result, second);
  }
  signal.throwIfAborted();
  const { display } = loop;
  display.warnOnce("check", result.warning);
  warnOfSpread(loop, state, result.score, scoreOfSameFiles(state));
  const isBaseline =
    purposeOf(state) === "best" && (state.remeasure || !state.baseline) && !isWatching(state);
  if (isBaseline && result.score !== undefined) {
    const figure = joined(" ", `${result.score}`, result.unit, `(${direction(state.options)})`);
    display.say(`Baseline: ${figure}, read from "${oneLine(result.line ?? "", QUOTED)}"`);
  }
  return afterCheck(state, result, Date.now(), ms);
}

async function runCheck(host: Host, state: State, signal: AbortSignal): Promise<CheckResult> {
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
  const status = await runInShell(host, variables, check, {
    onText: (text) => reader.add(text),
    signal,
    timeout,
  });
  const { output, sighting } = reader.end();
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
  return { passed, status, output: excerpt(output, OUTPUT_CHARS), failure, ...reading, warning };
}

function warnOfSpread({ display }: Loop, { options }: State, a?: number, b?: number): void {
  if (a === undefined || b === undefined || !compare(options, a, b) || !display.isNews("spread", true))
    return;
  const spread = Number(Math.abs(a - b).toPrecision(3));
  display.warn(
    `Two readings of the same files gave ${b} and ${a}. That spread of ${spread} is more than --noise ${options.noise ?? 0}, so chance can decide which round is best.`,
  );
}
