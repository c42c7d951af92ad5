// Small context windows: how much the loop may say in one, and when Pi's compaction cannot help.
import * as Pi from "@earendil-works/pi-coding-agent";
import { CURES, type Host, Loop, MARGIN_TOKENS, type State } from "../../index.ts";

/** Pi's own prompt and tools take about this many tokens. */
const PROMPT_TOKENS = 1600;
/** With this much room beside them, nothing is shortened. */
const FULL_SIZE_TOKENS = 26_000;

declare module "../../index.ts" {
  interface Facts {
    smallWindow?: boolean; // The window is so small that Pi's compaction would keep it full.
  }
}

/** The share of its full size that a handover may take in this window. On the last try it is 0. */
export function roomFor({ failure }: State, window = Infinity): number {
  if (failure && failure.handovers >= CURES.handovers) return 0;
  const room = (window || Infinity) - MARGIN_TOKENS - PROMPT_TOKENS;
  return Math.min(1, Math.max(0, room / FULL_SIZE_TOKENS));
}

/** Whether the recent history that Pi's compaction always keeps could fill the window by itself. */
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
