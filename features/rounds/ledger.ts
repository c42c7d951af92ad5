// What the package keeps count of as it reads a session: rounds, cost, and the user's messages.
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { type Format, isHandover, type Log, type Message, type State } from "../../index.ts";
import { type Note, notesIn } from "./notes.ts";
import type { Row } from "./state.ts";
import { costOf, typedByUser } from "./work.ts";

/** The kind of usage that holds an estimated cost, and the types of entry for a notice and for what follows a summary. */
export const ESTIMATE = "pi-loop-estimate";
export const NOTICE_ENTRY = "pi-loop-notice";
export const MEMORY_ENTRY = "pi-loop-memory";
const KEPT_MESSAGES = 300;
/** By this request after a start or a compaction, the model has read what it works on. */
const FLOOR_REQUEST = 20;

/** The counts since the loop was last turned on. */
export interface Totals {
  cost: number;
  estimated?: boolean; // Part of the cost is an estimate.
  errors: number;
  compactions: number;
  handovers: number;
  /** Since the last compaction: the answered requests, and the context's tokens at the latest and at FLOOR_REQUEST. */
  context: { requests: number; size: number; floor: number };
  endedAt: number; // When the loop ended, or was last seen at work.
  rows: Row[];
  notes: Note[]; // The model's notes for the user, each once.
  blocks: Note[]; // What the model has said that it is blocked by, each once.
  answersPutBack: string[]; // The protected paths that were put back after each answer.
  scores: number[]; // The score of each measurement, if the check gives scores.
}

interface UsersMessage {
  text: string;
  round: number;
  at: number;
  answered?: boolean;
}

declare module "../../index.ts" {
  interface Log {
    earlier: State; // The state before the latest entry.
    said: UsersMessage[]; // The user's latest messages.
    beforeGoal?: { id: string; round?: number }; // The last entry before work on the goal began.
    rows: Row[]; // Every judged round of the session.
    endings: { at: number; text: string }[]; // What the user was told as each loop of the session ended.
    memories: Map<number, string>; // The text that follows each summary of Pi's, by the summary's time.
    totals: Totals;
  }
}

const NEW_CONTEXT = { requests: 0, size: 0, floor: 0 };

function noTotals(): Totals {
  return {
    cost: 0,
    errors: 0,
    compactions: 0,
    handovers: 0,
    context: NEW_CONTEXT,
    endedAt: 0,
    rows: [],
    notes: [],
    blocks: [],
    answersPutBack: [],
    scores: [],
  };
}

export function emptyLedger(format: Format): Partial<Log> {
  return {
    earlier: format.initial,
    said: [],
    rows: [],
    endings: [],
    memories: new Map(),
    totals: noTotals(),
  };
}

export function foldLedger(log: Log, entry: Pi.SessionEntry, change?: Partial<State>): void {
  const { open, iteration } = log.earlier;
  if (log.beforeGoal?.round === iteration && !open) log.beforeGoal.id = entry.id;
  if (change?.goal) log.beforeGoal = { id: entry.id, round: open ? undefined : iteration };
  if (change) foldChange(log, change, Date.parse(entry.timestamp));
  if (entry.type === "custom" && entry.customType === NOTICE_ENTRY) {
    const { ending, text } = (entry.data ?? {}) as { ending?: boolean; text?: string };
    if (ending && text) log.endings.push({ at: Date.parse(entry.timestamp), text });
  }
  if (entry.type === "custom" && entry.customType === MEMORY_ENTRY) {
    const { summaryAt = 0, text = "" } = (entry.data ?? {}) as { summaryAt?: number; text?: string };
    log.memories.set(summaryAt, text);
  }
  if (entry.type === "compaction") log.totals.context = NEW_CONTEXT;
  if (entry.type === "message") foldMessage(log, entry.message);
  if (log.state.phase !== "off") foldTotals(log, entry);
  log.earlier = log.state;
}

function foldChange(log: Log, change: Partial<State>, at: number): void {
  const { startedAt, phase, row, check, checked, needs, answerPutBack } = change;
  if (startedAt !== undefined) log.totals = noTotals();
  const { totals } = log;
  if (log.earlier.phase !== "off" && phase) totals.endedAt = at;
  if (row) {
    totals.rows.push(row);
    log.rows.push({ ...row, at });
  }
  if (needs && !totals.blocks.some(({ text }) => text === needs))
    totals.blocks.push({ round: row?.round ?? log.state.iteration, text: needs });
  if (answerPutBack) totals.answersPutBack.push(answerPutBack.names);
  if (check === null) totals.scores = [];
  if (check?.score !== undefined && !checked?.again && !checked?.pending) totals.scores.push(check.score);
}

function foldMessage(log: Log, message: Message): void {
  if (message.role === "assistant" && message.stopReason === "stop") {
    for (const said of log.said) said.answered = true;
  }
  const text = typedByUser(message);
  if (!text) return;
  log.said = [...log.said, { text, round: log.state.iteration, at: message.timestamp }].slice(-KEPT_MESSAGES);
}

function foldTotals({ totals, state }: Log, entry: Pi.SessionEntry): void {
  totals.cost += costOf(entry);
  if (entry.type === "usage" && entry.kind === ESTIMATE) totals.estimated = true;
  if (entry.type === "compaction") totals[isHandover(entry) ? "handovers" : "compactions"]++;
  if (entry.type !== "message") return;
  totals.endedAt = Date.parse(entry.timestamp);
  if (entry.message.role !== "assistant") return;
  const { stopReason, content, usage } = entry.message;
  if (stopReason === "error") totals.errors++;
  // The last line of a reply that broke off may be only a beginning.
  const whole = stopReason !== "error" && stopReason !== "aborted";
  if (whole) {
    const [requests, size] = [totals.context.requests + 1, Pi.calculateContextTokens(usage)];
    totals.context = { requests, size, floor: requests === FLOOR_REQUEST ? size : totals.context.floor };
  }
  const reply = Ai.contentText(content);
  for (const text of notesIn(whole ? reply : reply.slice(0, reply.lastIndexOf("\n") + 1))) {
    if (!totals.notes.some((note) => note.text === text)) totals.notes.push({ round: state.iteration, text });
  }
}
