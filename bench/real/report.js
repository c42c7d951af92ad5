// Reads a run's figures from its session, and prints the saved results as tables.
import { COMPARED } from "./tasks.js";

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export function figuresOf(entries) {
  const replies = entries.flatMap(({ message }) => (message?.role === "assistant" ? [message] : []));
  const ending = entries.findLast(({ customType }) => customType === "pi-loop-result")?.data;
  return {
    ending: ending?.reason,
    rounds: ending?.rounds ?? 1,
    calls: sum(replies, ({ content }) => content.filter(({ type }) => type === "toolCall").length),
    errors: replies.filter(({ stopReason }) => stopReason === "error").length,
    read: sum(replies, ({ usage }) => usage.input + usage.cacheWrite),
    cached: sum(replies, ({ usage }) => usage.cacheRead),
    written: sum(replies, ({ usage }) => usage.output),
  };
}

const line = (...cells) => `| ${cells.join(" | ")} |`;
const table = (titles, rows) => [line(...titles), `|${"---|".repeat(titles.length)}`, ...rows].join("\n");
const spent = (runs) => [
  ...["rounds", "calls"].map((field) => sum(runs, (run) => run[field])),
  ["read", "cached", "written"].map((field) => sum(runs, (run) => run[field])).join(" / "),
  `${sum(runs, ({ seconds }) => seconds)} s`,
];

export function tables(results) {
  const titles = ["Solved", "Rounds", "Tool calls", "Tokens: new / cached / written", "Time"];
  const totals = COMPARED.map((way) => {
    const runs = results.filter(({ name }) => name.endsWith(`/${way}`));
    return line(way, `${runs.filter(({ solved }) => solved).length} of ${runs.length}`, ...spent(runs));
  });
  const each = results.map((run) =>
    line(run.name, run.solved ? "yes" : "no", ...spent([run]), run.errors, run.ending ?? ""),
  );
  return `${table(["Way", ...titles], totals)}\n\n${table(["Run", ...titles, "Errors", "Ending"], each)}`;
}
