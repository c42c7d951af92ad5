// Draws each check and each verdict as one line of the transcript.
import { stripVTControlCharacters } from "node:util";
import * as Pi from "@earendil-works/pi-coding-agent";
import * as Tui from "@earendil-works/pi-tui";
import { joinTruthy, oneLine, type State, STATE_ENTRY } from "../../index.ts";
import { STORED } from "../policy/stored.ts";
import { FATES } from "../rounds/state.ts";
import { checkStatus } from "../verify/report.ts";

export function drawResults(pi: Pi.ExtensionAPI): void {
  pi.registerEntryRenderer(STATE_ENTRY, ({ data }, { expanded: open }, theme) => {
    const [line, more] = (STORED.isRecord(data) && transcriptLine(data)) || [];
    if (!line) return undefined;
    const head = theme.fg("accent", "∞ ") + theme.fg("muted", oneLine(line));
    if (!open || !more) return new Tui.TruncatedText(head, 1, 0);
    return new Tui.Text(`${head}\n${theme.fg("dim", stripVTControlCharacters(more))}`, 1, 0);
  });
}

/**
 * The line for a check or a verdict. Under --keep-best, a check's line waits until it is known whether the round is
 * kept.
 */
function transcriptLine(entry: Partial<State>): [string, string] | undefined {
  const { check, checked, output = "", verdicts, reviewedRound } = entry;
  const verdict = reviewedRound && verdicts?.at(-1);
  if (verdict) return [`review · ${oneLine(verdict)}`, verdict];
  if (!check || checked?.pending) return undefined;
  const { again, change, fate } = checked ?? {};
  const delta = change ? `(${change > 0 ? "+" : ""}${change})` : "";
  const score = !again && check.score !== undefined && joinTruthy(" ", `score ${check.score}`, delta);
  return [joinTruthy(" · ", `check ${checkStatus(check)}`, score, fate && FATES[fate]), output];
}
