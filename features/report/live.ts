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
import { describeCall } from "../rounds/work.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { roughly } from "../util/text.ts";
import { isChallenged } from "../verify/state.ts";
import { Trials } from "../verify/trial.ts";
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
export function roundTag({ iteration, base, options: { max } }: State): string {
  return joinTruthy("/", `∞ loop #${iteration}`, max && iteration <= base + max && `${base + max}`);
}

/** The round, the results and the cost are in the panel. */
export function statusNow(loop: Loop, doing?: string): string | undefined {
  const { store, driver, tracker } = loop;
  const { state } = store;
  if (!driver.on)
    return driver.mode.is === "off" && isPaused(state) ? `∞ loop #${state.iteration} paused` : undefined;
  const held = doing === WAITING || service(loop, HangDetector).dialog || service(loop, Tasks).fault;
  const step = service(loop, Trials).isRunning ? "trying your tests…" : doing;
  const activity = held ? WAITING : joinTruthy(" ", isWatching(state) && "watching", step);
  const line = statusLine(state, tracker.tools, activity || undefined, "∞ loop");
  return joinTruthy(" · ", line, isChallenged(state) && `challenged: ${plural(state.doubtCount, "doubt")}`);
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
  const { ctx, store, display, driver, tracker, events } = loop;
  if (ctx.hasUI) return;
  let sentAt = 0;
  events.on("judged", () => {
    const { state, log } = store;
    sentAt = 0;
    if (state.row) display.say(roundLine(state, state.row, tracker.tools, log.totals.cost));
  });
  events.on("shown", () => {
    const { state } = store;
    if (
      display.isNews("failure's line", state.failure?.count) &&
      driver.on &&
      state.restAt >= loop.openedAt
    ) {
      const rest = pacedWait(state, HINTS);
      const line = statusLine(state, tracker.tools, rest ? countdown(rest) : undefined, roundTag(state));
      display.say(`${line} · ${state.failure?.text}`);
    }
    if (driver.mode.is !== "round") sentAt = 0;
    else if (!sentAt) sentAt = Date.now();
    const minutes = sentAt && Math.floor((Date.now() - sentAt) / MINUTE_MS);
    if (display.isNews("minute", minutes)) {
      const { openCall } = service(loop, HangDetector);
      display.say(
        `  round ${state.iteration}, ${minutes}m: ${openCall ? describeCall(openCall) : "waiting for the model"}`,
      );
    }
    const colour =
      state.checked && !state.open && (isWatching(state) ? "passes: watching" : "fails: working");
    if (driver.on && state.options.watch && display.isNews("watch", colour))
      display.say(`The check ${colour}.`);
  });
}
