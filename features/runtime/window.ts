// Small context windows: how much the loop may say in one, and when Pi's compaction cannot help.
import * as Pi from "@earendil-works/pi-coding-agent";
import { CURES, type Host, Loop, MARGIN_TOKENS, type State } from "../../index.ts";

/** Pi's own prompt and tools take about this much, and with this much room nothing is cut. */
const PROMPT_TOKENS = 1600;
const FULL_SIZE_TOKENS = 26_000;

declare module "../../index.ts" {
  interface Facts {
    smallWindow?: boolean; // The window is so small that Pi's compaction would keep it full.
  }
}

/** The share of their full size that the handover gets in this window; the last try gets none. */
export function roomFor({ failure }: State, window = Infinity): number {
  if (failure && failure.handovers >= CURES.handovers) return 0;
  const room = (window || Infinity) - MARGIN_TOKENS - PROMPT_TOKENS;
  return Math.min(1, Math.max(0, room / FULL_SIZE_TOKENS));
}

/** Pi's compaction keeps a fixed amount of recent history, which alone can fill a small window. */
export function hasSmallWindow({ pi, ctx }: Host): boolean {
  const settings = Pi.SettingsManager.inMemory({ compaction: pi.getSettings().compaction });
  const keepRecentTokens = settings.getCompactionKeepRecentTokens(ctx.model);
  return (ctx.model?.contextWindow || Infinity) < keepRecentTokens + 2 * MARGIN_TOKENS;
}

export function hookWindow(loop: Loop): void {
  loop.pi.on("session_before_compact", ({ reason }) =>
    reason !== "manual" && loop.driver.on && hasSmallWindow(loop) ? { cancel: true } : undefined,
  );
}
