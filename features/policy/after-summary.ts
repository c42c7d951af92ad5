// Lets no summary of Pi's lose what the loop knows.
import { hintText, joinTruthy, type Log, Loop, type Message } from "../../index.ts";
import { MEMORY_ENTRY } from "../rounds/ledger.ts";
import { isPaused } from "../rounds/state.ts";
import { roomFor } from "../runtime/window.ts";
import { HINTS, QUESTIONS } from "./hints.ts";
import { memoryOf, memoryText } from "./memory.ts";

/** Stores the loop's memory beside each summary of Pi's. It stays the same from then on, so the cache holds, also over a restart. */
export function hookMemory(loop: Loop): void {
  const { pi, ctx, store, driver } = loop;
  pi.on("session_compact", ({ compactionEntry }) => {
    if (!driver.on && !isPaused(store.state)) return;
    store.update((state) => ({ ...state, quotedIn: 0 }));
    store.save();
    const { state } = store;
    const window = ctx.model?.contextWindow;
    // The summary has retold the conversation, and the progress file is one call away.
    const known = memoryText({ ...memoryOf(loop), reply: "", progress: "" }, roomFor(state, window));
    const asked = driver.mode.is === "round" && QUESTIONS.filter((hint) => state.hints.includes(hint));
    const question =
      asked && joinTruthy("\n\n", ...asked.map((hint) => hintText(HINTS[hint], state, window)));
    const text = joinTruthy(
      "\n\n",
      known,
      question && `## What round ${state.iteration} was asked\n${question}`,
    );
    store.append(MEMORY_ENTRY, { summaryAt: Date.parse(compactionEntry.timestamp), text });
  });
}

/** Adds the stored memory to a summary that Pi has made during this loop. */
export function withMemory(messages: Message[], { memories, state }: Log): Message[] {
  if (memories.size === 0) return messages;
  return messages.map((message) => {
    if (message.role !== "compactionSummary" || message.timestamp < state.startedAt) return message;
    return { ...message, summary: joinTruthy("\n\n", message.summary, memories.get(message.timestamp)) };
  });
}
