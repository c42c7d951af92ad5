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
import { CLOSED_PIPE, closedEarly, formsOf } from "./pipes.ts";
import { afterCheck, compare, purposeOf, scoreOfSameFiles, worseOf } from "./ranking.ts";
import { direction, LATE_CHECK } from "./report.ts";
import { misreadScript } from "./scripts.ts";
import { runInShell } from "./shell.ts";
import { type CheckResult, isTimedOut } from "./state.ts";
import { isWatching } from "./watch.ts";

const BROKEN_CHECK: Record<string, string> = {
  "exit 126": "a program in it is not executable (chmod +x gives a script its run bit)",
  "exit 127": "a command in it was not found",
};

/** Under --noise, a would-be best is measured once more, and the worse reading counts. */
export async function measure(loop: Loop, before: State, signal: AbortSignal): Promise<Patch> {
  const began = Date.now();
  let result = await runCheck(loop, before, signal);
  signal.throwIfAborted();
  const ms = Date.now() - began;
  let state = withSpread(loop, before, result.score, scoreOfSameFiles(before));
  if (state.options.noise && afterCheck(state, result, 0, 0).found?.best) {
    const second = await runCheck(loop, { ...state, unit: result.unit ?? state.unit }, signal);
    signal.throwIfAborted();
    state = withSpread(loop, state, result.score, second.score);
    result = worseOf(state.options, result, second);
  }
  const { display } = loop;
  display.warnOnce("check", result.warning);

  const isBaseline =
    purposeOf(state) === "best" && (state.remeasure || !state.baseline) && !isWatching(state);
  if (isBaseline && result.score !== undefined) {
    const figure = joined(" ", `${result.score}`, result.unit, `(${direction(state.options)})`);
    display.say(`Baseline: ${figure}, read from "${oneLine(result.line ?? "", QUOTED)}"`);
  }
  const patch = { ...afterCheck(state, result, Date.now(), ms), spread: state.spread };
  if (!patch.met) return patch;
  own(loop, Definition).look("user");
  return { ...patch, ...doubtedPass(patched(loop.store.state, patch), loop.ctx.cwd) };
}

async function runCheck(host: Host, state: State, signal: AbortSignal): Promise<CheckResult> {
  const [strict = "", plain] = formsOf(state.options.check ?? "");
  const result = await runForm(host, state, strict, signal);
  return plain && result.passed ? runForm(host, state, plain, signal) : result;
}

async function runForm(host: Host, state: State, command: string, signal: AbortSignal): Promise<CheckResult> {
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
  const status = await runInShell(host, variables, command, {
    onText: (text) => reader.add(text),
    signal,
    timeout,
  });
  const { output, sighting, tests } = reader.end();
  const closed = closedEarly(check, status, output);
  const [passed, reading] = [status === "exit 0", sighting && scoreOf(sighting, state.unit)];
  const warning = joined(
    "\n",
    BROKEN_CHECK[status] &&
      `The check itself is broken (${status}): ${BROKEN_CHECK[status]}. ${oneLine(output.slice(-LINE))}`,
    isTimedOut({ status }) && `The check ${status}, which counts as a failure. ${LATE_CHECK}.`,
    closed && CLOSED_PIPE,
    reading?.warning,
    name && passed && !sighting && `The check printed no line like "${name}: 12.5", so there is no score.`,
  );
  // A check that prints nothing does not show whether its failure is the same.
  const failure = passed || !output ? "" : gistOf(output);
  const how = joined(", ", status, closed && "as a pipe was closed early");
  return { passed, status: how, output: excerpt(output, OUTPUT_CHARS), failure, tests, ...reading, warning };
}

/** Two readings of the same files show what chance can do. */
function withSpread({ display }: Loop, state: State, a?: number, b?: number): State {
  if (a === undefined || b === undefined || !compare(state, a, b)) return state;
  const spread = Number(Math.abs(a - b).toPrecision(12));
  if (!state.spread) {
    display.warn(
      `Two readings of the same files gave ${b} and ${a}. That spread of ${spread} is more than --noise ${state.options.noise ?? 0}, so it is now the margin for a new best.`,
    );
  }
  return { ...state, spread };
}
