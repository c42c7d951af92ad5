// What the package adds to the outcome of a round whose run has ended.
import { type Evidence, goalAt, type Outcome, type Round } from "../../index.ts";
import { unsticks } from "../options/table.ts";
import { blockIn, headline } from "../rounds/replies.ts";
import { workOf } from "../rounds/sameness.ts";
import { type Call, editedPath, workIn } from "../rounds/work.ts";
import { isNearCopy } from "../unstick/detectors.ts";
import { isProgress } from "../util/files.ts";
import { claimIn } from "../verify/claims.ts";

/** With how many rounds before it a round's calls and its reply are compared, and how many calls each remembers. */
const COMPARED = { calls: 20, replies: 5 };
const REMEMBERED_CALLS = 50;

export function readMore(round: Round, { log, cut, rounds, now }: Evidence): Partial<Outcome> {
  const { goal, options, base } = log.state;
  const { seconds, cost, calls, edited, report } = workIn(round);
  const work = workOf(calls);
  // A claim is about the goal that the round was sent with.
  const lastWords = round.finished && !cut && goalAt(log, round.sentAt) === goal ? round.reply : "";
  const claim = claimIn(lastWords);
  const earlier = unsticks(options) ? rounds(COMPARED.replies + 1) : [];
  const isCopied = ({ number, reply }: Round): boolean =>
    number > base && number < round.number && isNearCopy(round.reply, reply);
  const lately = log.totals.rows.slice(-COMPARED.calls);
  const wereMadeLately = (some: Call[]): boolean =>
    some.length > 0 && workOf(some).every((call) => lately.some((row) => row.work.includes(call)));
  const edits = calls.filter((call) => editedPath(call).some((path) => !isProgress(path)));
  // The call or request that a cut has aborted is not in the session yet.
  const lastEntry = round.entries.findLast(({ type }) => type === "message" || type === "custom_message");
  const aborted = cut && lastEntry ? Math.max(0, now - Date.parse(lastEntry.timestamp)) / 1000 : 0;
  return {
    claim,
    needs: claim === "blocked" ? blockIn(lastWords) : undefined,
    seconds: Number((seconds + aborted).toFixed(1)),
    cost: Number(cost.toFixed(6)),
    edited: new Set(edited).size,
    report: headline(report),
    work: work.slice(-REMEMBERED_CALLS).join(" "),
    repeated: wereMadeLately(calls),
    sameEdits: wereMadeLately(edits) || undefined,
    copied: earlier.some(isCopied) || undefined,
  };
}
