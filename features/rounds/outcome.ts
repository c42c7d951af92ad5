// What the package adds to the outcome of a round whose run has ended.
import { type Background, goalAt, type Outcome, type Round } from "../../index.ts";
import { handsOver, unsticks } from "../command/options.ts";
import { isNearCopy } from "../unstick/detectors.ts";
import { claimIn } from "../verify/claims.ts";
import { blockIn, headline } from "./replies.ts";
import { workOf } from "./sameness.ts";
import { workIn } from "./work.ts";

/** A round is compared with this many before it. */
const COMPARED_ROUNDS = 5;

export function readMore(round: Round, { log, cut, rounds }: Background): Partial<Outcome> {
  const { goal, options, base } = log.state;
  const { seconds, cost, calls, edited, report } = workIn(round);
  const work = workOf(calls, handsOver(options));
  // A claim is about the goal that the round was sent with.
  const lastWords = round.finished && !cut && goalAt(log, round.sentAt) === goal ? round.reply : "";
  const claim = claimIn(lastWords);
  const earlier = unsticks(options) ? rounds(COMPARED_ROUNDS + 1) : [];
  const isCopied = ({ number, reply }: Round): boolean =>
    number > base && number < round.number && isNearCopy(round.reply, reply);
  return {
    claim,
    needs: claim === "blocked" ? blockIn(lastWords) : undefined,
    seconds: Number(seconds.toFixed(1)),
    cost: Number(cost.toFixed(6)),
    edited: new Set(edited).size,
    report: headline(report),
    work,
    repeated: calls.length > 0 && log.totals.rows.slice(-COMPARED_ROUNDS).some((row) => row.work === work),
    copied: earlier.some(isCopied) || undefined,
  };
}
