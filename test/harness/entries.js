// Session entries as Pi writes them, for the tests of what reads them.
const at = (timestamp) => ({ timestamp: new Date(timestamp).toISOString() });
const message = (fields, timestamp) => ({
  type: "message",
  message: { ...fields, timestamp },
  ...at(timestamp),
});

export const tick = (round, time = 0) => ({
  type: "custom_message",
  customType: "pi-loop-tick",
  details: { round },
  ...at(time),
});

export function reply(text, more = {}, time = 0) {
  const usage = { input: 100, output: 10, cacheRead: 0, cacheWrite: 0, cost: { total: 0.1 }, ...more.usage };
  return message(
    { role: "assistant", stopReason: "stop", content: [{ type: "text", text }], ...more, usage },
    time,
  );
}

export const error = (errorMessage, time) =>
  reply("", { stopReason: "error", errorMessage, usage: { cost: { total: 0 } } }, time);
export const user = (content, time = 0) => message({ role: "user", content }, time);
export const compaction = (details) => ({ type: "compaction", details, ...at(0) });

/** A tool call and its result. */
export function call(name, args, { text = "", time = 0, ...more } = {}) {
  const result = { role: "toolResult", toolCallId: "1", toolName: name, isError: false, ...more };
  return [
    reply(
      "",
      { stopReason: "toolUse", content: [{ type: "toolCall", id: "1", name, arguments: args }] },
      time,
    ),
    message({ ...result, content: [{ type: "text", text }] }, time),
  ];
}

/** Each judged round's line of the table. */
export const rowsIn = (entries) => entries.flatMap(({ data }) => data?.row ?? []);
