// The table of rounds.
import { stripVTControlCharacters } from "node:util";
import * as Tui from "@earendil-works/pi-tui";
import { joinTruthy, plural, type State } from "../../index.ts";
import { restoreCommand } from "../git/words.ts";
import { mark } from "../rounds/results.ts";
import { FATES, type Row } from "../rounds/state.ts";
import { clockTime, roughly, someOf } from "../util/text.ts";

/** The table shows a round's report only if this many characters of it fit. */
export const SHORTEST_REPORT = 20;

type Column = (row: Partial<Row>) => string | number | false | undefined;

/** The titles and the rows, in aligned columns. A column with nothing in it is left out. */
function aligned(rows: Partial<Row>[], columns: Record<string, Column>): string[] {
  const shown = Object.entries(columns).flatMap(([title, column]) => {
    const cells = [title, ...rows.map(column).map((value) => (value === false ? "" : String(value ?? "")))];
    const width = Math.max(...cells.map((text) => text.length));
    return cells.slice(1).some(Boolean) ? [cells.map((text) => text.padEnd(width + 2))] : [];
  });
  return Array.from({ length: rows.length + 1 }, (_, i) => shown.map((cells) => cells[i]).join(""));
}

/** The last rounds, up to `most`, and what they have deleted or lost to a take-back. */
export function roundsTable(
  { base, baseline }: State,
  rows: Row[],
  { width, now, most }: { width: number; now: number; most: number },
): string {
  if (rows.length === 0) return "";
  const shown: Partial<Row>[] = rows.slice(-most);
  const first = shown.findIndex(({ round = 0 }) => round > base);
  if (baseline?.score !== undefined) shown.splice(Math.max(0, first), 0, baseline);
  const [titles = "", ...cells] = aligned(shown, {
    Round: ({ round }) => round ?? "start",
    At: ({ at }) => at && clockTime(at, now),
    Time: ({ seconds }) => seconds !== undefined && roughly(seconds),
    Cost: ({ cost }) => cost !== undefined && `$${cost.toFixed(2)}`,
    Check: ({ passed, timedOut }) =>
      passed !== undefined && joinTruthy(" ", mark(passed), timedOut && "timeout"),
    Score: ({ score, best }) => score !== undefined && `${Number(score.toPrecision(7))}${best ? "*" : ""}`,
    Fate: ({ fate }) => fate && FATES[fate],
    Files: ({ files }) => files,
  });
  // Where the figures leave a report no room, it gets a line of its own.
  const below = titles.length > width - SHORTEST_REPORT;
  const lines = shown.flatMap(({ report = "" }, i) =>
    below ? [cells[i] ?? "", `  ${report}`] : [`${cells[i]}${report}`],
  );
  const fitted = [titles + (below ? "" : "Report"), ...lines].map((line) =>
    stripVTControlCharacters(Tui.truncateToWidth(line.trimEnd(), width, "…")),
  );
  const left = rows.length - most;
  const starred = cells.some((text) => text.includes("*"));
  const legend = joinTruthy("; ", starred && "* a new best", left > 0 && `${left} more in /loop status all`);
  const deletions = rows.flatMap(({ round, deleted }) =>
    deleted ? `Round ${round} deleted ${deleted}` : [],
  );
  const older = deletions.length - most;
  const more = older > 0 && `${plural(older, "earlier round")} deleted files too`;
  const takenBack = (most < Infinity ? [] : rows).map(
    ({ round, undone }) =>
      undone?.paths.length &&
      `Taken back from round ${round}: ${someOf(undone.paths, Infinity)}\n  ${restoreCommand(undone.commit)}`,
  );
  return joinTruthy("\n", ...fitted, legend, more, ...deletions.slice(-most), ...takenBack);
}
