// /loop status.
import * as Tui from "@earendil-works/pi-tui";
import {
  joinTruthy,
  type Log,
  Loop,
  type MaybeText,
  oneLine,
  plural,
  RESUME,
  UNIT_SECONDS,
  UNREADABLE,
} from "../../index.ts";
import { gitCommands } from "../git/words.ts";
import { ENDINGS, reasonFor } from "../limits/endings.ts";
import { costSoFar, usedSoFar } from "../limits/limits.ts";
import { countsFiles, echoOptions } from "../options/table.ts";
import { standingOf } from "../remote/addresses.ts";
import { addressee } from "../remote/reach.ts";
import { modelsNotes } from "../rounds/notes.ts";
import { isPaused } from "../rounds/state.ts";
import { type Screen, screenNow, withSummary } from "../runtime/notices.ts";
import { clockTime, roughly } from "../util/text.ts";
import { checkFacts } from "../verify/report.ts";
import { isWatching } from "../verify/watch.ts";
import { roundsTable } from "./table.ts";

/** Who drives the stored loop: this process, another one, or none. */
type Runner = "here" | number | undefined;

/** The most rounds, notes and blocks that are shown, unless the user asks for all. */
const LATEST = 10;

export function showStatus(loop: Loop, all: boolean): void {
  const { log, elsewhere } = addressee(loop, "/loop status", { reads: true });
  loop.display.say(
    statusReport(
      log,
      Date.now(),
      loop.driver.on ? "here" : elsewhere?.owner.pid,
      screenNow(),
      all ? Infinity : LATEST,
    ),
  );
}

export function statusReport(log: Log, now: number, runner: Runner, screen: Screen, most = LATEST): string {
  const { state, totals } = log;
  if (!state.goal && runner) return `The loop runs in process ${runner}, whose session cannot be read.`;
  if (!state.goal) return "The loop is off and has no goal yet. See /loop help.";
  const { options, productive, startedAt } = state;
  const until = runner ? now : totals.endedAt;
  const seconds = startedAt ? Math.max(0, until - startedAt) / 1000 : 0;
  const counts = { ...state.interventions, handover: totals.handovers, compaction: totals.compactions };
  const interventions = Object.entries(counts).map(([name, count]) => count && `${name} ×${count}`);
  const hourly =
    seconds >= UNIT_SECONDS.h && `${((productive * UNIT_SECONDS.h) / seconds).toFixed(1)} an hour`;

  const facts: Record<string, MaybeText> = {
    Loop: phaseText(log, runner),
    Goal: oneLine(state.goal),
    Options: echoOptions(options) || "none",
    Rounds: `${state.iteration - state.base} since turned on, ${state.iteration} in this session`,
    Productive: (productive || countsFiles(options)) && joinTruthy(", ", plural(productive, "round"), hourly),
    Started: startedAt && clockTime(startedAt, now),
    [state.phase === "off" && !isPaused(state) ? "Ended" : "Last active"]:
      !runner && until && clockTime(until, now),
    Elapsed: roughly(seconds),
    Cost: costSoFar(state, totals),
    Errors: `${totals.errors}`,
    ...checkFacts(state, totals),
    "Best commit": state.bestCommit.slice(0, 10),
    Interventions: joinTruthy(", ", ...interventions) || "none",
    "Blocked by": state.needs,
    "Last stop": state.stopped && ENDINGS[state.stopped] && reasonFor(state.stopped, options),
  };
  const lines = Object.entries(facts).flatMap(([name, value]) =>
    value
      ? Tui.wrapTextWithAnsi(value, screen.width - 15).map((part, i) => (i ? "" : name).padEnd(15) + part)
      : [],
  );
  const text = joinTruthy(
    "\n\n",
    lines.join("\n"),
    roundsTable(state, log.rows, { width: screen.width, now, most }),
    gitCommands(state),
    ...modelsNotes(state, totals, most),
  );
  const reason = !runner && state.phase === "off" && !isPaused(state) && facts["Last stop"];
  return withSummary(
    text,
    `The loop is ${joinTruthy(": ", facts.Loop, reason)}. ${usedSoFar(state, totals)}.`,
    screen,
  );
}

function phaseText({ state, damaged }: Log, runner: Runner): string {
  if (typeof runner === "number")
    return `${state.phase.replace("off", "running")}, in another Pi (process ${runner})`;
  if (damaged) return `off. ${UNREADABLE}`;
  if (state.phase === "off") return isPaused(state) ? "paused" : "off";
  if (!runner && state.phase === "stopping") return standingOf(state);
  if (!runner) return `interrupted: no Pi is working on it. ${RESUME}`;
  return joinTruthy(", ", state.phase, isWatching(state) && "watching");
}
