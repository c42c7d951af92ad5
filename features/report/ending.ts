// What the user is told as the loop ends, and the result that programs read.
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
import { ENDINGS, exitCode } from "../endings.ts";
import { chainOf } from "../git/state.ts";
import { gitCommands, gitEnding } from "../git/words.ts";
import { Headless } from "../headless.ts";
import { answeredRounds, usedSoFar } from "../limits.ts";
import { own } from "../own.ts";
import { Messages } from "../remote/messages.ts";
import { Tasks } from "../tasks.ts";
import { remainingDoubts } from "../verify/doubts.ts";
import { checkEnding, scoreTotals } from "../verify/report.ts";
import { currentResult } from "../verify/state.ts";
import { callUser, fits, type Screen, screenNow, withGist } from "./notices.ts";
import { roundsTable } from "./table.ts";

const RESULT_ENTRY = "pi-loop-result";
/** The most lines that the ending of one or two rounds takes. */
const SHORT_ENDING = 14;

export function reportEnding(loop: Loop, { ending, state, detail }: End): void {
  const { store, display } = loop;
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
  const text = endingReport(state, ending, store.log, more, screenNow());
  const level = store.fault || code !== 0 ? "warning" : "info";
  if (ending === "asked" || ending === "paused") display.say(text, level);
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
    doubts: remainingDoubts(state),
    checkpoint: firstCommit ? chainOf(state) : undefined,
  });
}

function endingReport(state: State, ending: Ending, { totals }: Log, detail: string, screen: Screen): string {
  const why =
    ending === "paused" ? "The loop is paused. /loop goes on." : `The loop is off: ${ENDINGS[ending].says}.`;
  const used = usedSoFar(state, totals);
  const lines = [...checkEnding(state, ending), ...gitEnding(state)];
  const head = joined("\n", why, detail, ...lines, state.row && joined("; ", used, scoreTotals(state)));
  const table = roundsTable(state, totals.rows, screen.width);
  const whole = joined("\n\n", head, table, gitCommands(state));
  const crowded = table && totals.rows.length <= 2 && !fits(whole, { ...screen, height: SHORT_ENDING });
  return withGist(crowded ? `${head}\n/loop status shows the rounds.` : whole, `${why} ${used}.`, screen);
}
