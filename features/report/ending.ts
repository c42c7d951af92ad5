// What the user is told as the loop ends, and the result that programs read.
import * as Pi from "@earendil-works/pi-coding-agent";
import {
  defined,
  type End,
  type Ending,
  joined,
  type Log,
  Loop,
  type Part,
  type State,
  troubleOf,
} from "../../index.ts";
import { hasEnd } from "../command/options.ts";
import { ENDINGS, exitCode } from "../endings.ts";
import { workingTreeOf } from "../files.ts";
import { chainOf } from "../git/state.ts";
import { gitEnding, usersEditsLine } from "../git/words.ts";
import { Headless } from "../headless.ts";
import { answeredRounds, usedSoFar } from "../limits.ts";
import { own } from "../own.ts";
import { Messages } from "../remote/messages.ts";
import { remarksText } from "../rounds/remarks.ts";
import { Tasks } from "../tasks.ts";
import { shellWord } from "../text.ts";
import { remainingDoubts } from "../verify/doubts.ts";
import { checkEnding, scoreTotals } from "../verify/report.ts";
import { currentResult } from "../verify/state.ts";
import { changedLine } from "./changed.ts";
import { announce, callUser, fits, type Screen, screenNow, withGist } from "./notices.ts";
import { roundsTable } from "./table.ts";

const RESULT_ENTRY = "pi-loop-result";
/** The most lines that the ending of one or two rounds takes. */
const SHORT_ENDING = 14;

export function reportEnding(loop: Loop, { ending, state, detail }: End): void {
  const { store, ctx } = loop;
  const details: Partial<Record<Ending, Part>> = {
    unreachable: state.failure?.text,
    storage: troubleOf(loop),
  };
  const more = joined(
    "\n",
    details[ending],
    own(loop, Tasks).fault?.text,
    own(loop, Messages).undelivered(),
    detail,
  );
  if (ending !== "paused") store.append(RESULT_ENTRY, resultOf(state, ending, store.log, Date.now()));
  const code = exitCode(ending, state.options);
  own(loop, Headless).loopEnded(code);
  const text = endingReport(state, ending, store.log, more, nextCommand(ctx, state, ending), screenNow());
  const level = store.fault || code !== 0 ? "warning" : "info";
  if (ending === "asked" || ending === "paused") announce(loop, text, level);
  else callUser(loop, "ended", text, level);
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
    notes: totals.remarks,
    needs: state.needs || undefined,
    checkpoint: firstCommit ? chainOf(state) : undefined,
  });
}

/** An ending that leaves the loop to be resumed says how by itself. */
function nextCommand({ hasUI, cwd }: Pi.ExtensionContext, state: State, ending: Ending): Part {
  const { changed, firstCommit, needs, options, met } = state;
  const typed = (command: string): string => (hasUI ? command : `pi -p --continue ${shellWord(command)}`);
  if (ENDINGS[ending].leaves) return undefined;
  if (firstCommit && changed?.count !== 0)
    return `Next, to make a branch of the work: ${typed("/loop-branch")}`;
  const open = !met && (needs || hasEnd(options) || !changed?.count);
  if (open) return `Next, to go on: ${typed("/loop")}`;
  if (changed?.count && workingTreeOf(cwd)) return "Next, to read the work: git diff HEAD";
  return `Next, to see the rounds: ${typed("/loop status")}`;
}

/** What happened, what needs the user, and what to do next. The table gives way to those. */
function endingReport(
  state: State,
  ending: Ending,
  { totals }: Log,
  detail: string,
  next: Part,
  screen: Screen,
): string {
  const why =
    ending === "paused" ? "The loop is paused. /loop goes on." : `The loop is off: ${ENDINGS[ending].says}.`;
  const used = usedSoFar(state, totals);
  const head = joined(
    "\n",
    why,
    detail,
    state.row && joined("; ", used, scoreTotals(state)),
    changedLine(state),
    remarksText(totals.remarks),
    ...checkEnding(state, ending),
    usersEditsLine(state),
    ...gitEnding(state),
    state.needs && `The model is blocked: ${state.needs}`,
  );
  const whole = joined("\n\n", head, roundsTable(state, totals.rows, screen.width), next);
  const height = totals.rows.length <= 2 ? Math.min(SHORT_ENDING, screen.height) : screen.height;
  if (fits(whole, { ...screen, height })) return whole;
  const short = joined("\n", head, next);
  return fits(short, screen)
    ? short
    : joined("\n", withGist(head, `${why} ${used}.`, { ...screen, height: 0 }), next);
}
