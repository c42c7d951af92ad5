// The entry that programs read when the loop has ended. Its fields are a stable interface.
import { defined, type Ending, type Log, type State } from "../../index.ts";
import { chainOf } from "../git/state.ts";
import { answeredRounds } from "../limits/limits.ts";
import { remainingDoubts } from "../verify/doubts.ts";
import { currentResult } from "../verify/state.ts";

export const RESULT_ENTRY = "pi-loop-result";

export function resultOf(state: State, ending: Ending, { totals }: Log, now: number): object {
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
    allowed: options.allow ? state.allowed : undefined,
    notes: totals.notes,
    needs: state.needs || undefined,
    blocks: totals.blocks,
    checkpoint: firstCommit ? chainOf(state) : undefined,
  });
}
