// What is shown while the loop runs: its first notice, the status line and the headless log.
import {
  banner,
  clip,
  countdown,
  joinTruthy,
  Loop,
  plural,
  type Start,
  type State,
  statusLine,
  type Tools,
  WAITING,
} from "../../index.ts";
import { HangDetector } from "../limits/hangs.ts";
import { dollars, limitNotice, usedSoFar } from "../limits/limits.ts";
import { echoOptions } from "../options/table.ts";
import { HINTS } from "../policy/hints.ts";
import { pacedWait } from "../policy/pace.ts";
import { resultsOf } from "../rounds/results.ts";
import { isPaused, type Row } from "../rounds/state.ts";
import { type Call, describeCall } from "../rounds/work.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { roughly } from "../util/text.ts";
import { isChallenged } from "../verify/doubts.ts";
import { isTimedOut } from "../verify/state.ts";
import { isWatching } from "../verify/watch.ts";
import { SHORTEST_REPORT } from "./table.ts";

const LOG_LINE = 120;
const MINUTE_MS = 60_000;

export function startNotice({ store }: Loop, how: Start): string {
  const { state } = store;
  const { totals } = store.log;
  const options = echoOptions(state.options);
  return joinTruthy(
    "\n",
    banner(state, how, `with ${usedSoFar(state, totals, " and ")} so far`),
    options && `Options: ${options}`,
    limitNotice(state, { now: Date.now(), totals }),
  );
}

/** The round's number, as in `#12/50`. If --max was set below the rounds already run, it is left out. */
function roundTag({ iteration, base, options: { max } }: State): string {
  return joinTruthy("/", `∞ loop #${iteration}`, max && iteration <= base + max && `${base + max}`);
}

export function fullStatusLine(state: State, tools: Tools, cost: number, doing?: string): string {
  const { options, check } = state;
  return joinTruthy(
    " · ",
    statusLine(state, tools, doing, roundTag(state)),
    ...(check ? resultsOf({ ...check, timedOut: isTimedOut(check) }) : []),
    isChallenged(state) && `challenged: ${plural(state.doubtCount, "doubt")}`,
    options["max-cost"] && dollars(cost, options),
  );
}

export function statusNow(loop: Loop, doing?: string): string | undefined {
  const { store, driver, tracker } = loop;
  const { state, log } = store;
  if (!driver.on)
    return driver.mode.is === "off" && isPaused(state) ? `∞ loop #${state.iteration} paused` : undefined;
  const held = doing === WAITING || service(loop, HangDetector).dialog || service(loop, Tasks).fault;
  const activity = held ? WAITING : joinTruthy(" ", isWatching(state) && "watching", doing);
  return fullStatusLine(state, tracker.tools, log.totals.cost, activity || undefined);
}

/** The line that print mode logs for a round. */
function roundLine(state: State, row: Row, tools: Tools, cost: number): string {
  const figures = joinTruthy(
    " · ",
    roundTag(state),
    row.files === undefined && plural(tools.count, "tool"),
    ...resultsOf(row),
    row.files !== undefined && plural(row.files, "file"),
    `took ${roughly(row.seconds)}, ${dollars(state.options["max-cost"] ? cost : row.cost, state.options)}`,
  );
  const left = Math.max(2 * SHORTEST_REPORT, LOG_LINE - figures.length - 3);
  return joinTruthy(" · ", figures, clip(row.report, left));
}

/** In print mode, logs a line for each round, each error, each change of a watched check, and each minute of a round. */
export function hookLog(loop: Loop): void {
  const { pi, ctx, store, display, driver, tracker, events } = loop;
  if (ctx.hasUI) return;
  let latestCall = "";
  let sentAt = 0;
  pi.on("tool_execution_start", ({ toolName: name, args, parentToolCallId }) => {
    if (!parentToolCallId) latestCall = describeCall({ name, args: (args ?? {}) as Call["args"] });
  });
  events.on("judged", () => {
    const { state, log } = store;
    sentAt = 0;
    if (state.row) display.say(roundLine(state, state.row, tracker.tools, log.totals.cost));
  });
  events.on("failed", ({ text }) => {
    const rest = pacedWait(store.state, HINTS);
    const line = fullStatusLine(
      store.state,
      tracker.tools,
      store.log.totals.cost,
      rest ? countdown(rest) : undefined,
    );
    if (driver.on) display.say(`${line} · ${text}`);
  });
  events.on("shown", () => {
    const { state } = store;
    if (driver.mode.is !== "round") sentAt = 0;
    else if (!sentAt) [sentAt, latestCall] = [Date.now(), ""];
    const minutes = sentAt && Math.floor((Date.now() - sentAt) / MINUTE_MS);
    if (display.isNews("minute", minutes)) {
      display.say(`  round ${state.iteration}, ${minutes}m: ${latestCall || "no tool call yet"}`);
    }
    const colour =
      state.checked && !state.open && (isWatching(state) ? "passes: watching" : "fails: working");
    if (driver.on && state.options.watch && display.isNews("watch", colour))
      display.say(`The check ${colour}.`);
  });
}
