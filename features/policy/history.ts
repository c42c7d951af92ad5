// Keeps the rounds' results and the endings in the model's view once the instructions are retired, so that it can
// answer questions about them.
import * as Ai from "@earendil-works/pi-ai";
import { clip, isInstruction, joinTruthy, type Log, type MaybeText, type Message } from "../../index.ts";
import { resultsOf } from "../rounds/results.ts";
import type { Row } from "../rounds/state.ts";
import { LONGEST_REPORT, quotedLines } from "../util/text.ts";

function resultLine(row: Row): MaybeText {
  const results = joinTruthy(
    ", ",
    ...resultsOf(row),
    row.best && "a new best",
    row.putBack && `protected paths put back (${row.putBack})`,
  );
  const undone = row.fate === "back" && "Its changes are no longer in the files.";
  return results && joinTruthy(" ", `Result of round ${row.round}: ${results}.`, undone);
}

function endingMessage({ at, text }: Log["endings"][number], results: MaybeText): Message {
  const content = joinTruthy(
    "\n",
    results,
    "A loop of this session has ended. The user was told:",
    quotedLines(clip(text.replace(/\n+Next, .*$/, ""), LONGEST_REPORT)),
  );
  return { role: "custom", customType: "pi-loop-ending", content, display: false, timestamp: at };
}

/** Gives each retired instruction the result of the round before it, and adds each ending where it came. */
export function withHistory(messages: Message[], { rows, endings, state }: Log): Message[] {
  const since =
    messages.find(({ role }) => role !== "system" && role !== "compactionSummary")?.timestamp ?? Infinity;
  // A compaction may have taken all that came before the latest ending.
  const due = endings.filter(
    (ending) => ending.at >= since || (state.phase === "off" && ending === endings.at(-1)),
  );
  let told = rows.findLastIndex(({ at = 0 }) => at <= since);
  const resultsUntil = (time: number): string => {
    const lines: MaybeText[] = [];
    for (told = Math.max(0, told); (rows[told]?.at ?? Infinity) <= time; told++)
      lines.push(resultLine(rows[told] as Row));
    return joinTruthy("\n", ...lines);
  };
  const shaped: Message[] = [];
  for (const message of messages) {
    const isTurn = message.role === "user" || message.role === "custom";
    for (let ending = due[0]; isTurn && ending && ending.at < message.timestamp; ending = due[0]) {
      shaped.push(endingMessage(ending, resultsUntil(ending.at)));
      due.shift();
    }
    const results = isInstruction(message) ? resultsUntil(message.timestamp) : "";
    const isRetired = results && isInstruction(message) && !message.details;
    shaped.push(
      isRetired ? { ...message, content: `${results}\n${Ai.contentText(message.content)}` } : message,
    );
  }
  return shaped;
}
