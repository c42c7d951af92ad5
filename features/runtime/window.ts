// Small context windows: how much the loop may say in one, and when Pi's compaction cannot help.
import * as Pi from "@earendil-works/pi-coding-agent";
import { CURES, Loop, LoopPart, MARGIN_TOKENS, type State } from "../../index.ts";
import { service } from "../util/service.ts";

/** Pi's own prompt and tools take about this many tokens. */
const PROMPT_TOKENS = 1600;
/** With this much room beside them, nothing is shortened. */
const FULL_SIZE_TOKENS = 26_000;
/** A summary frees little if it leaves this share of the size at which Pi would summarise again. */
const MOST_KEPT = 0.75;
export const CHARS_A_TOKEN = 4;

declare module "../../index.ts" {
  interface Facts {
    uselessSummary?: boolean; // Pi's compaction would keep the window full, or fail.
  }
}

/** The share of its full size that a handover may take in this window. On the last try it is 0. */
export function roomFor({ failure }: State, window = Infinity): number {
  if (failure && failure.handovers >= CURES.handovers) return 0;
  const room = (window || Infinity) - MARGIN_TOKENS - PROMPT_TOKENS;
  return Math.min(1, Math.max(0, room / FULL_SIZE_TOKENS));
}

/** Whether Pi's summary is of no use, so that the context is left to fill up, and a handover then takes its place. */
export class Summaries extends LoopPart {
  /** The count of handovers when a summary of Pi's last failed for good. Pi would pay for another before every request. */
  private failedAt?: number;

  get areUseless(): boolean {
    const { pi, ctx, store } = this.loop;
    const settings = Pi.SettingsManager.inMemory({ compaction: pi.getSettings().compaction });
    const { keepRecentTokens, reserveTokens } = settings.getCompactionSettings(ctx.model);
    const window = ctx.model?.contextWindow || Infinity;
    // The system prompt and the recent history stay, whatever is summarised.
    const kept = keepRecentTokens + ctx.getSystemPrompt().length / CHARS_A_TOKEN;
    const freesLittle =
      window < keepRecentTokens + 2 * MARGIN_TOKENS || kept > MOST_KEPT * (window - reserveTokens);
    return freesLittle || this.failedAt === store.current().totals.handovers;
  }

  failed(): void {
    this.failedAt = this.loop.store.current().totals.handovers;
  }
}

/** Whether a summary has failed after the model had written it, so that it was paid for and will fail again. */
export function failedForGood({ errorMessage = "" }: Pi.SessionCompactFailedEvent): boolean {
  return /summarization (?:failed: generation hit|attempted to call)/i.test(errorMessage);
}

export function hookWindow(loop: Loop): void {
  const summaries = service(loop, Summaries);
  loop.pi.on("session_before_compact", ({ reason }) =>
    reason !== "manual" && loop.driver.on && summaries.areUseless ? { cancel: true } : undefined,
  );
  loop.pi.on("session_compact_failed", (event) => {
    if (event.reason === "threshold" && failedForGood(event)) summaries.failed();
  });
}
