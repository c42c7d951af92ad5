// What the user is told as the loop ends, and the result that programs read.
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  defined,
  type End,
  type Ending,
  joinTruthy,
  type Log,
  Loop,
  type MaybeText,
  oneLine,
  PI_PRINT,
  type State,
  troubleOf,
} from "../../index.ts";
import { chainOf } from "../git/state.ts";
import { gitEnding, usersEditsLine } from "../git/words.ts";
import { ENDINGS, exitCode, reasonFor } from "../limits/endings.ts";
import { answeredRounds, usedSoFar } from "../limits/limits.ts";
import { endsWhenMet } from "../options/table.ts";
import { changedLine } from "../policy/changed.ts";
import { Messages } from "../remote/messages.ts";
import type { Totals } from "../rounds/ledger.ts";
import { earlierBlocks, notesText } from "../rounds/notes.ts";
import { Headless } from "../runtime/headless.ts";
import { announce, fits, notifyUser, type Screen, screenNow, withSummary } from "../runtime/notices.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { shellWord } from "../util/text.ts";
import { remainingDoubts } from "../verify/doubts.ts";
import { checkEnding, scoreTotals } from "../verify/report.ts";
import { currentResult } from "../verify/state.ts";
import { roundsTable } from "./table.ts";

const RESULT_ENTRY = "pi-loop-result";
/** The most lines that the ending of one or two rounds takes. */
const SHORT_ENDING = 14;

export function reportEnding(loop: Loop, { ending, state, detail }: End): void {
  const { store, ctx } = loop;
  const details: Partial<Record<Ending, MaybeText>> = {
    unreachable: state.failure?.text,
    storage: troubleOf(loop),
  };
  const more = joinTruthy(
    "\n",
    details[ending],
    service(loop, Tasks).fault?.text,
    service(loop, Messages).undelivered(),
    detail,
  );
  if (ending !== "paused") store.append(RESULT_ENTRY, resultOf(state, ending, store.log, Date.now()));
  const code = exitCode(ending, state.options);
  service(loop, Headless).loopEnded(code);
  const text = endingReport(ctx, { ending, state, detail: more }, store.log, screenNow());
  const level = store.fault || code !== 0 ? "warning" : "info";
  announce(loop, text, level, { ending: ending !== "paused" });
  if (ending !== "asked" && ending !== "paused") notifyUser(loop, "ended", text);
}

/** The `pi-loop-result` entry. Its fields are a stable interface. */
function resultOf(state: State, ending: Ending, { totals }: Log, now: number): object {
  const { met, options, best, firstCommit } = state;
  return defined({
    reason: ending,
    met,
    rounds: answeredRounds(state),
    cost: Number(totals.cost.toFixed(6)),
    seconds: Math.round((now - state.startedAt) / 1000),
    passed: options.check && !state.unchecked ? currentResult(state)?.passed : undefined,
    best: best?.score,
    bestRound: best?.round,
    formerBest: state.formerBest?.score,
    doubts: remainingDoubts(state),
    notes: totals.notes,
    needs: state.needs || undefined,
    blocks: totals.blocks,
    checkpoint: firstCommit ? chainOf(state) : undefined,
  });
}

/** The one command that the ending suggests. An ending that leaves the loop to be resumed has its own. */
function nextCommand({ hasUI }: Pi.ExtensionContext, state: State, ending: Ending): MaybeText {
  const { changed, firstCommit, needs, options, met } = state;
  const typed = (command: string): string =>
    hasUI ? command : `${PI_PRINT} --continue ${shellWord(command)}`;
  if (ENDINGS[ending].leaves) return undefined;
  const read = changed?.shownBy && `Next, to read the work: ${changed.shownBy}`;
  if (ending === "doubts") return read || `Next, to see the rounds: ${typed("/loop status")}`;
  if (firstCommit && changed?.count !== 0)
    return `Next, to make a branch of the work: ${typed("/loop-branch")}`;
  const open = !met && (needs || endsWhenMet(options) || !changed?.count);
  if (open) return `Next, to go on: ${typed("/loop")}`;
  if (changed?.count && read) return read;
  return `Next, to see the rounds: ${typed("/loop status")}`;
}

function unfinishedLine({ row, base }: State): MaybeText {
  if (!row?.unfinished || row.round <= base) return undefined;
  return `Round ${row.round} was cut short, so its work is unfinished${row.fate === "back" ? " and was taken back" : ""}.`;
}

function putBackLine({ rows, answersPutBack }: Totals): MaybeText {
  const names = [...rows.flatMap(({ putBack }) => putBack ?? []), ...answersPutBack].flatMap((list) =>
    list.split(", "),
  );
  return (
    names.length > 0 &&
    `The model changed protected paths, which were put back: ${oneLine([...new Set(names)].join(", "))}`
  );
}

/**
 * The ending's text: what happened, what needs the user, and what to do next. The table of rounds gets the room that
 * is left.
 */
function endingReport(
  ctx: Pi.ExtensionContext,
  { ending, state, detail }: End,
  { totals }: Log,
  screen: Screen,
): string {
  const next = nextCommand(ctx, state, ending);
  const why =
    ending === "paused"
      ? "The loop is paused. /loop goes on."
      : `The loop is off: ${reasonFor(ending, state.options)}.`;
  const used = usedSoFar(state, totals);
  const head = joinTruthy(
    "\n",
    why,
    detail,
    state.row && joinTruthy("; ", used, scoreTotals(state)),
    changedLine(state, ctx.cwd),
    unfinishedLine(state),
    putBackLine(totals),
    notesText(totals.notes),
    ...checkEnding(state, ending),
    usersEditsLine(state),
    ...gitEnding(state),
    earlierBlocks(state, totals),
    state.needs && `The model is blocked: ${state.needs}`,
  );
  const whole = joinTruthy("\n\n", head, roundsTable(state, totals.rows, screen.width), next);
  const height = totals.rows.length <= 2 ? Math.min(SHORT_ENDING, screen.height) : screen.height;
  if (fits(whole, { ...screen, height })) return whole;
  const short = joinTruthy("\n", head, next);
  return fits(short, screen)
    ? short
    : joinTruthy("\n", withSummary(head, `${why} ${used}.`, { ...screen, height: 0 }), next);
}
