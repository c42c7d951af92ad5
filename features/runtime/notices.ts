// The ways to tell the user something besides a plain notice, and the room that there is for it.
import { stripVTControlCharacters } from "node:util";
import * as Pi from "@earendil-works/pi-coding-agent";
import * as Tui from "@earendil-works/pi-tui";
import { isDisposed, Loop, oneLine } from "../../index.ts";
import { NOTICE_ENTRY } from "../rounds/ledger.ts";
import { SCREEN_WIDTH } from "../util/text.ts";

/** Lines of the screen that Pi itself takes. */
const PI_LINES = 8;
const NARROWEST = 40;

type NoticeLevel = "info" | "warning";

/** The room for a notice. A log has no height. */
export interface Screen {
  width: number;
  height: number;
}

/** Pi pads a notice by a column on each side. */
export function screenNow(): Screen {
  const terminal = [process.stdout, process.stderr].find(({ isTTY, rows }) => isTTY && rows);
  const { columns, rows } = terminal ?? { columns: SCREEN_WIDTH + 2, rows: Infinity };
  return { width: Math.max(NARROWEST, columns - 2), height: rows - PI_LINES };
}

export function fits(text: string, { width, height }: Screen): boolean {
  return Tui.wrapTextWithAnsi(text, width).length <= height;
}

/** Adds a summary to a report that is too long for the screen, which shows only its end. */
export function withSummary(text: string, summary: string, screen: Screen): string {
  return fits(text, screen) ? text : `${text}\n\n${summary}`;
}

/**
 * Shows a text that stays in the transcript. The terminal UI replaces one ordinary notice by the next, and keeps none
 * over a restart.
 */
export function announce(
  { ctx, store, display }: Loop,
  text: string,
  level: NoticeLevel = "info",
  more?: { ending: boolean },
): void {
  if (isDisposed(ctx)) return;
  store.append(NOTICE_ENTRY, { text, level, ...more });
  if (ctx.mode !== "tui" || store.fault) display.say(text, level);
}

export function drawNotices(pi: Pi.ExtensionAPI): void {
  pi.registerEntryRenderer<{ text?: string; level?: NoticeLevel }>(
    NOTICE_ENTRY,
    ({ data }, _options, theme) => {
      const text = stripVTControlCharacters(String(data?.text ?? ""));
      return new Tui.Text(theme.fg(data?.level === "warning" ? "warning" : "muted", text), 1, 0);
    },
  );
}

/** Logs a line of progress in print mode. The terminal UI has the status line instead. */
export function logLine({ ctx, display }: Loop, text: string): void {
  if (!ctx.hasUI) display.say(text);
}

/** Tells the user of something that only they can mend, by a notice that stays and by a notification. */
export function callUser(loop: Loop, reason: string, text: string): void {
  announce(loop, text, "warning");
  notifyUser(loop, reason, text);
}

/** An event for other extensions, and a desktop notification. */
export function notifyUser({ pi, ctx }: Loop, reason: string, text: string): void {
  if (isDisposed(ctx)) return;
  pi.events.emit("pi-loop:attention", { reason, text });
  if (ctx.mode === "tui") process.stdout.write(notification(oneLine(text.split("\n")[0] ?? "")));
}

/** tmux drops a notification unless it is wrapped and allowed, but it always passes a bell on. */
function notification(body: string): string {
  const kitty = `\x1b]99;i=1:d=0;pi-loop\x1b\\\x1b]99;i=1:p=body;${body}\x1b\\`;
  const sequence = process.env.KITTY_WINDOW_ID ? kitty : `\x1b]777;notify;pi-loop;${body}\x07`;
  return process.env.TMUX ? `\x1bPtmux;${sequence.replaceAll("\x1b", "\x1b\x1b")}\x1b\\\x07` : sequence;
}
