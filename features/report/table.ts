// The table of rounds.
import { stripVTControlCharacters } from "node:util";
import * as Tui from "@earendil-works/pi-tui";
import { joinTruthy, plural, type State } from "../../index.ts";
import { mark } from "../rounds/results.ts";
import { FATES, type Row } from "../rounds/state.ts";
import { clockTime, roughly } from "../util/text.ts";

const ROUNDS_IN_TABLE = 10;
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

/** The last rounds. With `now`, as in `/loop status`, it has clock times. */
export function roundsTable({ base, baseline }: State, rows: Row[], width: number, now?: number): string {
  if (rows.length === 0) return "";
  const shown: Partial<Row>[] = rows.slice(-ROUNDS_IN_TABLE);
  const first = shown.findIndex(({ round = 0 }) => round > base);
  if (baseline?.score !== undefined) shown.splice(Math.max(0, first), 0, baseline);
  const [titles = "", ...cells] = aligned(shown, {
    Round: ({ round }) => round ?? "start",
    At: ({ at }) => (now && at ? clockTime(at, now) : undefined),
    Time: ({ seconds }) => seconds !== undefined && roughly(seconds),
    Cost: ({ cost }) => cost !== undefined && `$${cost.toFixed(2)}`,
    Check: ({ passed, timedOut }) =>
      passed !== undefined && joinTruthy(" ", mark(passed), timedOut && "timeout"),
    Score: ({ score, best }) => score !== undefined && `${Number(score.toPrecision(7))}${best ? "*" : ""}`,
    Fate: ({ fate }) => fate && FATES[fate],
    Files: ({ files }) => files,
  });
  // Where the figures leave a report no room, it gets a line of its own.
  const below = now && titles.length > width - SHORTEST_REPORT;
  const lines = shown.flatMap(({ report = "" }, i) =>
    below ? [cells[i] ?? "", `  ${report}`] : [`${cells[i]}${report}`],
  );
  const fitted = [titles + (below ? "" : "Report"), ...lines].map((line) =>
    stripVTControlCharacters(Tui.truncateToWidth(line.trimEnd(), width, "…")),
  );
  const left = rows.length - ROUNDS_IN_TABLE;
  const starred = cells.some((text) => text.includes("*"));
  const legend = joinTruthy("; ", starred && "* a new best", left > 0 && `${left} more not shown`);
  const deletions = rows
    .filter(({ deleted }) => deleted)
    .map(({ round, deleted }) => `Round ${round} deleted ${deleted}`);
  const older = deletions.length - ROUNDS_IN_TABLE;
  const more = older > 0 && `${plural(older, "earlier round")} deleted files too`;
  return joinTruthy("\n", ...fitted, legend, more, ...deletions.slice(-ROUNDS_IN_TABLE));
}
