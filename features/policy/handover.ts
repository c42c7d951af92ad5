// The handover: a summary that the loop writes in place of the history, for --fresh and when nothing else fits.
import {
  afterHandover,
  Loop,
  type Moment,
  needsRoom,
  type State,
  type Step,
  writeHandover,
} from "../../index.ts";
import { handsOver } from "../options/table.ts";
import { roomFor } from "../runtime/window.ts";
import { memoryOf, memoryText } from "./memory.ts";

export function isPoisoned({ failure, options }: State): boolean {
  const again = failure?.kind === "poisoned" && failure.repeats > 1 && failure.handovers === 0;
  return again && handsOver(options);
}

/**
 * The handover that is due, if any. After an overflow the model first gets to summarise, unless that cannot help or a
 * handover is as good.
 */
export function handoverStep(state: State, { uselessSummary }: Moment): Step | undefined {
  const { failure, options, wipe } = state;
  const tried = failure && failure.compactions + failure.handovers > 0;
  const due = needsRoom(state) ? tried || handsOver(options) || uselessSummary : wipe || isPoisoned(state);
  return due ? { do: "handOver", run: handOver } : undefined;
}

export function handedOver(state: State): State {
  const cures = state.failure?.kind === "overflow" || isPoisoned(state);
  return { ...(cures ? afterHandover(state) : state), wipe: false, quotedIn: 0 };
}

function handOver(loop: Loop): void {
  const { ctx, store } = loop;
  // The row of the round that has just ended belongs in the summary.
  store.save();
  const share = roomFor(handedOver(store.state), ctx.model?.contextWindow);
  writeHandover(loop, memoryText(memoryOf(loop), share));
  store.update(handedOver);
}
