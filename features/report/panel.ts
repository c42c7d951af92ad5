// The panel above the editor, which says at a glance how the night is going. What the loop is doing this very second
// is in the status line.
import { stripVTControlCharacters } from "node:util";
import * as Tui from "@earendil-works/pi-tui";
import {
  IDLE_ROUNDS,
  isDisposed,
  joinTruthy,
  Loop,
  type MaybeText,
  oneLine,
  type State,
  troubleOf,
  UNIT_SECONDS,
} from "../../index.ts";
import { HangDetector } from "../limits/hangs.ts";
import { nearestLimit } from "../limits/limits.ts";
import { keepsBest } from "../options/table.ts";
import type { Totals } from "../rounds/ledger.ts";
import { resultsOf } from "../rounds/results.ts";
import { screenNow } from "../runtime/notices.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { writeDuration } from "../util/text.ts";
import { isWorkList } from "../verify/lists.ts";
import { sparkline } from "../verify/report.ts";
import { currentResult, isChallenged, isTimedOut } from "../verify/state.ts";

/** Time counts in whole minutes, so that the panel changes seldom. */
function progressLine(state: State, totals: Totals, now: number): string {
  const seconds = Math.floor((now - state.startedAt) / 60_000) * 60;
  const hourly =
    seconds > 0 && totals.cost > 0 && `$${((totals.cost * UNIT_SECONDS.h) / seconds).toFixed(2)} an hour`;
  return joinTruthy(
    " · ",
    state.iteration > state.base ? `Round ${state.iteration}` : "Starting",
    seconds > 0 && writeDuration(seconds),
    joinTruthy(", ", `${totals.estimated ? "about " : ""}$${totals.cost.toFixed(2)}`, hourly),
    nearestLimit(state, { now: state.startedAt + seconds * 1000, totals }),
  );
}

function resultsLine(state: State, { scores }: Totals, cwd: string): string {
  const { check, best, boxes, options, unit } = state;
  const result = options.check ? currentResult(state) : undefined;
  const score = keepsBest(options) ? best?.score : check?.score;
  const lists = Object.entries(boxes).flatMap(([name, { now }]) => (isWorkList(state, cwd, name) ? now : []));
  const total = (kind: "all" | "ticked"): number => lists.reduce((sum, list) => sum + list[kind], 0);
  return joinTruthy(
    " · ",
    ...(result ? resultsOf({ passed: result.passed, timedOut: isTimedOut(result) }) : []),
    total("all") > 0 && `${total("ticked")} of ${total("all")} boxes ticked`,
    score !== undefined &&
      joinTruthy(
        " ",
        keepsBest(options) ? "best" : "score",
        `${score}`,
        unit,
        scores.length > 1 && sparkline(scores),
      ),
    best && best.score !== score && `best ${best.score}`,
  );
}

/** What the loop needs or waits for or, if nothing, the last round's report. */
function newsLine(loop: Loop, state: State): MaybeText {
  const { needs, failure, row, idle, doubts } = state;
  const [trouble, { dialog }] = [
    troubleOf(loop) ?? service(loop, Tasks).fault?.text,
    service(loop, HangDetector),
  ];
  if (trouble) return `Held up: ${trouble}`;
  if (dialog) return joinTruthy(": ", "A dialog needs your answer", dialog.title);
  if (failure) return `Waits for the provider: ${failure.text}`;
  if (needs) return `Needs you: ${needs}`;
  if (isChallenged(state)) return `In doubt: ${doubts[0]}`;
  const fate = row?.fate === "back" ? ", taken back" : idle >= IDLE_ROUNDS ? `, idle for ${idle} rounds` : "";
  return row && `Last round${fate}: ${row.report || "(no report)"}`;
}

function panelLines(loop: Loop): string[] {
  const { state, log } = loop.store;
  const lines = [
    progressLine(state, log.totals, Date.now()),
    resultsLine(state, log.totals, loop.ctx.cwd),
    newsLine(loop, state),
  ];
  return lines.flatMap((line) => (line ? oneLine(line) : []));
}

export function hookPanel(loop: Loop): void {
  const { ctx, driver, display, events } = loop;
  events.on("shown", () => {
    if (isDisposed(ctx) || !ctx.hasUI) return;
    const [lines, { width }] = [driver.on ? panelLines(loop) : undefined, screenNow()];
    if (!display.isNews("panel", JSON.stringify([lines, width]))) return;
    ctx.ui.setWidget(
      "pi-loop",
      lines?.map((line) => stripVTControlCharacters(Tui.truncateToWidth(line, width, "…"))),
    );
  });
}
