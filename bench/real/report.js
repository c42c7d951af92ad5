// Reads a run's figures from its sessions, and prints the saved results as a table.
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export function figuresOf(entries) {
  const replies = entries.flatMap(({ message }) => (message?.role === "assistant" ? [message] : []));
  const writes = replies.flatMap(({ content }) => content.filter(({ name }) => name === "write"));
  const [first, second] = writes.map((call) => call.arguments.content.trim());
  return {
    ending: entries.findLast(({ customType }) => customType === "pi-loop-result")?.data,
    copied: second === undefined ? undefined : first === second,
    errors: replies.filter(({ stopReason }) => stopReason === "error").length,
    read: sum(replies, ({ usage }) => usage.input + usage.cacheWrite),
    written: sum(replies, ({ usage }) => usage.output),
  };
}

const line = (...cells) => `| ${cells.join(" | ")} |`;
const count = (runs, test) => runs.filter(test).length;
const TITLES = [
  "Way",
  "Solved",
  "At the first attempt",
  "Only this way",
  "Only the shell loop",
  "Second attempt equals the first",
  "Attempts",
  "New tokens read",
  "Tokens written",
];

/** `results` has each way's runs, with the tasks in the same order. */
export function table(results) {
  const rows = Object.entries(results).map(([way, runs]) => {
    const shell = way === "shell" ? undefined : results.shell;
    return line(
      way,
      `${count(runs, ({ solved }) => solved)} of ${runs.length}`,
      count(runs, ({ solved, attempts }) => solved && attempts === 1),
      shell && count(runs, ({ solved }, i) => solved && !shell[i].solved),
      shell && count(runs, ({ solved }, i) => !solved && shell[i].solved),
      `${count(runs, ({ copied }) => copied)} of ${count(runs, ({ copied }) => copied !== undefined)}`,
      ...["attempts", "read", "written"].map((field) => sum(runs, (run) => run[field]).toLocaleString("en")),
    );
  });
  return [line(...TITLES), `|${"---|".repeat(TITLES.length)}`, ...rows].join("\n");
}
