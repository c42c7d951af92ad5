// Answers Pi's question whether to keep the provider's prompt cache warm, while the loop is on.
import * as Ai from "@earendil-works/pi-ai";
import { Loop, type State } from "../../index.ts";
import { isLastRound, isUsedUp } from "../limits/limits.ts";
import { countsFiles } from "../options/table.ts";
import { isWatching } from "../verify/watch.ts";
import { compactionPays } from "./compaction.ts";

/** Whether a check, a reviewer, a snapshot or a delay comes between two rounds. */
export function pausesBetweenRounds({ options }: State): boolean {
  return countsFiles(options) || Boolean(options.review || options.delay);
}

/** Whether the next round will send this context again to the same model, as far as is known between two rounds. */
function keepsContext(state: State): boolean {
  const { phase, options, wipe, copying, loan, failure } = state;
  const ends = phase !== "running" || isLastRound(state) || isWatching(state);
  return !ends && !options.fresh && !wipe && !copying && !loan && !failure;
}

/**
 * Answers Pi's question. Pi expects an idle session to stay idle, but the loop knows that another round will come, and
 * often when.
 */
export function hookCacheWarming(loop: Loop): void {
  const { pi, store, driver, tracker, features } = loop;
  let request = { sentAt: 0, refreshes: 0 };
  pi.on("turn_start", () => void (request = { sentAt: Date.now(), refreshes: 0 }));
  pi.on("cache_warming_decision", ({ warmCost, missCost }) => {
    if (!driver.on) return undefined;
    const { state } = store;
    const now = Date.now();
    const neededAt = tracker.run.working
      ? now
      : Math.max(now, features.wakeTime(state, { now, since: 0, epoch: 0, notBefore: 0 }));
    const interval = (now - request.sentAt) / ++request.refreshes;
    const toCome = Math.max(1, Math.ceil((neededAt - now) / interval));
    const { totals } = store.current();
    const thenUsed = { ...totals, cost: totals.cost + toCome * warmCost };

    const isNeeded = tracker.run.working ? !state.failure : keepsContext(state) && !compactionPays(loop);
    const lastsUntilThen = neededAt === now || neededAt < request.sentAt + Ai.CACHE_WARMING_MAX_IDLE_AGE_MS;
    const pays = (request.refreshes - 1 + toCome) * warmCost < missCost;
    const limited =
      isUsedUp("max-cost", state, { now, totals: thenUsed }) ||
      isUsedUp("max-time", state, { now: neededAt });
    return { action: isNeeded && lastsUntilThen && pays && !limited ? "warm" : "stop" };
  });
}
