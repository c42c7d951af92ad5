// Runs the check once, and says what is wrong with the check itself.
import { type Host, joinTruthy, LINE, oneLine, type State } from "../../index.ts";
import { figureName, OPTIONS } from "../options/table.ts";
import { outputHash } from "../rounds/sameness.ts";
import { LONGEST_TIMER } from "../runtime/headless.ts";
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
import { misreadScript } from "./scripts.ts";
import { runInShell } from "./shell.ts";
import { type CheckResult, isTimedOut, LATE_CHECK } from "./state.ts";

const BROKEN_CHECK: Record<string, string> = {
  "exit 126": "a program in it is not executable (chmod +x gives a script its run bit)",
  "exit 127": "a command in it was not found",
};

/**
 * Runs the check once. Where `pipefail` may have decided the result without showing it, the command is also run
 * without.
 */
export async function runCheck(host: Host, state: State, signal: AbortSignal): Promise<CheckResult> {
  const { check = "" } = state.options;
  const result = await runCommand(host, state, withPipefail(check), signal);
  const withoutPipefail = (): Promise<CheckResult> => runCommand(host, state, check, signal);
  if (result.passed) return mayPassByPipefail(check) ? withoutPipefail() : result;
  const unexplained = /^exit \d+$/.test(result.status) && mayHideItsPipe(check);
  return unexplained && (await withoutPipefail()).passed ? explained(result, PIPE_FAILURES.earlier) : result;
}

function explained(result: CheckResult, cause: { status: string; warning: string }): CheckResult {
  const warning = joinTruthy("\n", result.warning, cause.warning);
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
  const { output, scoreLine } = reader.end();
  // A project whose test files have plain assertions never has a count.
  const { total, hasBareFiles } = reader.tests;
  const tests = total === 0 && hasBareFiles && !state.testsAtStart ? undefined : total;
  const [passed, reading] = [status === "exit 0", scoreLine && scoreOf(scoreLine, state.unit)];
  const warning = joinTruthy(
    "\n",
    BROKEN_CHECK[status] &&
      `The check itself is broken (${status}): ${BROKEN_CHECK[status]}. ${oneLine(output.slice(-LINE))}`,
    isTimedOut({ status }) && `The check ${status}, which counts as a failure. ${LATE_CHECK}.`,
    reading?.warning,
    name && passed && !scoreLine && `The check printed no line like "${name}: 12.5", so there is no score.`,
  );
  // A check that prints nothing does not show whether its failure is the same.
  const failure = passed || !output ? "" : outputHash(output);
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
