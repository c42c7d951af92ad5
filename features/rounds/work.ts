// Reads what a round did from its entries: its calls, edits, time, cost and report.
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { detailsOf, joinTruthy, type Message, oneLine, type Round } from "../../index.ts";
import { isProgress } from "../util/files.ts";
import { SUBJECT } from "../util/text.ts";

export interface Call {
  name: string;
  args: Record<string, unknown>;
  result: Ai.ToolResultMessage["content"];
  failed: boolean;
}

interface Work {
  seconds: number;
  cost: number;
  calls: Call[]; // The round's tool calls that have a result.
  edited: string[];
  report: string; // The round's last reply, unless that answers the user.
}

export function workIn({ entries, reply }: Round): Work {
  const work: Work = { seconds: 0, cost: 0, calls: [], edited: [], report: reply };
  const args = new Map<string, Call["args"]>();
  let clock = 0;
  for (const entry of entries) {
    work.cost += costOf(entry);
    // The wait before a retry is no part of the round's time.
    if (detailsOf(entry)) clock = Date.parse(entry.timestamp);
    if (entry.type !== "message") continue;
    const { message } = entry;
    work.seconds += Math.max(0, Date.parse(entry.timestamp) - clock) / 1000 || 0;
    clock = Date.parse(entry.timestamp);
    if (message.role !== "assistant") work.report = typedByUser(message) ? "" : reply;
    else
      for (const block of message.content) if (block.type === "toolCall") args.set(block.id, block.arguments);
    if (message.role === "toolResult") readResult(work, message, args.get(message.toolCallId) ?? {});
  }
  return work;
}

export const reportOf = (round?: Round): string => (round ? workIn(round).report : "");

function readResult(work: Work, message: Ai.ToolResultMessage, args: Call["args"]): void {
  const call = { name: message.toolName, args, result: message.content, failed: message.isError };
  const nested = (message.nestedCalls?.calls ?? []).map(({ name, arguments: given = {}, status }) => ({
    name,
    args: given,
    failed: status !== "ok",
  }));
  work.calls.push(call);
  work.edited.push(...[call, ...nested].flatMap(editedPath).filter((path) => !isProgress(path)));
}

export function costOf(entry: Pi.SessionEntry): number {
  return ((entry.type === "message" ? entry.message : entry) as { usage?: Ai.Usage }).usage?.cost?.total ?? 0;
}

/** The file that one of Pi's own tools changed. What a shell command changes, only the tree can tell. */
export function editedPath({ name, args, failed }: Omit<Call, "result">): string[] {
  return !failed && /edit|write|patch/i.test(name) && typeof args.path === "string" ? [args.path] : [];
}

/**
 * The text of a message, if the user typed it. The message that makes Pi write a new session to disk only looks like
 * theirs.
 */
export function typedByUser(message?: Message): string {
  const text = message?.role === "user" ? Ai.contentText(message.content) : "";
  return text.startsWith("/loop ") ? "" : text;
}

export function describeCall({ name, args }: Pick<Call, "name" | "args">): string {
  const subject = [args.command, args.path].find((value) => typeof value === "string");
  return oneLine(joinTruthy(" ", name, subject), SUBJECT);
}
