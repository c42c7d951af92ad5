/**
 * pi-loop: `/loop <goal>` keeps Pi working, round after round, until `/loop-off` or `/loop-off-now`.
 *
 * This file is the plain loop, and works when copied alone. Data flows one way through it:
 * entries → outcome → next → step → effect → instruction.
 *
 *   Pure:      Helpers, State, The seam, Errors, Rounds, Policy, Words, Context
 *   Touch Pi:  Store, Pi workarounds, Display, The running round, Steps, Driver, Commands, Wiring
 *
 * An instruction starts a round, which lasts until the model falls silent. A run is Pi's unit of work, and may
 * hold several rounds. A hint is a sentence that an instruction has because of the last round. A handover
 * replaces the context by a short text, without a model call.
 *
 * The package adds every option and every other command from features/, through "The seam".
 */
import { execFileSync } from "node:child_process";
import { hash } from "node:crypto";
import { EventEmitter } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:net";
import { join, sep } from "node:path";
import { setImmediate as nextTick, setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual, stripVTControlCharacters } from "node:util";
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import * as Tui from "@earendil-works/pi-tui";
import { type Static, type TSchema, Type } from "typebox";
import { Compile } from "typebox/compile";
import { Create } from "typebox/value";

type Message = Pi.ContextEvent["messages"][number];
type Model = Ai.Model<Ai.Api>;

// ── Helpers ─────────────────────────────────────────────────────────────────────────────────────

/** A piece of text, or nothing. `joinTruthy` leaves out the latter. */
type MaybeText = string | false | 0 | null | undefined;

/** The most characters of a goal, an error or a line of output, where it is shown in one line. */
const LINE = 300;
const WINDOWS = process.platform === "win32";

function joinTruthy(separator: string, ...parts: MaybeText[]): string {
  return parts.filter(Boolean).join(separator);
}

function clip(text: string, most: number): string {
  return text.length > most ? `${text.slice(0, most - 1).toWellFormed()}…` : text;
}

function oneLine(text: string, most = LINE): string {
  return clip(text, most)
    .replace(/[\s\p{Cc}]+/gu, " ")
    .trim();
}

function plural(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Masks every word with a digit, so that texts which differ only in counts, times or ids are equal. */
function withoutFigures(text: string): string {
  return text.replace(/\w+/g, (word) => (/\d/.test(word) ? "#" : word)).replace(/#(?:[.,:-]#)+/g, "#");
}

const UNIT_SECONDS = { d: 86_400, h: 3600, m: 60, s: 1 };
const TIME_UNIT = "(?:days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)";

/** The sum of the parts of a duration such as "1h 30m", "2 days and 5 min" or "1s250ms". */
function secondsIn(duration: string): number {
  const sizes: Record<string, number> = { ...UNIT_SECONDS, ms: 1e-3 };
  const parts = [...duration.toLowerCase().matchAll(/([\d.]+)\s*(ms|[dhms])/g)];
  return parts.reduce((sum, [, amount, unit = ""]) => sum + Number(amount) * (sizes[unit] ?? NaN), 0);
}

/** Gives undefined in place of an exception. */
function attempt<Result>(work: () => Result): Result | undefined {
  try {
    return work();
  } catch {
    return undefined;
  }
}

// ── State ───────────────────────────────────────────────────────────────────────────────────────

type Fields<Properties extends Type.TProperties> = Static<Type.TObject<Properties>>;

const Count = Type.Integer({ minimum: 0 });
const Text = Type.String();
const Flag = Type.Boolean();
const Real = Type.Number();
const orNull = <Schema extends TSchema>(schema: Schema) => Type.Union([Type.Null(), schema]);

/** The reasons for which the loop itself aborts a run. "error" only keeps Pi from retrying. */
interface Cuts {
  plain: "stopped" | "error" | "overflowing";
}
interface Hints {
  plain: keyof typeof PLAIN_HINTS;
}
interface Endings {
  plain: keyof typeof PLAIN_ENDINGS;
}
type Cut = Cuts[keyof Cuts];
type Hint = Hints[keyof Hints];
type Ending = Endings[keyof Endings];

const OUTCOME = {
  end: Type.Enum(["finished", "cut", "broke", "interrupted"]),
  cut: Type.Optional(Text),
  tools: Count, // Calls that the model asked for.
  allFailed: Flag,
  compacted: Flag, // The context overflowed on the way.
  tooLong: Type.Optional(Flag), // A reply stopped at the model's output limit.
};
/** What a round has done so far. One that is neither finished nor cut is taken up again. */
interface Outcome extends Fields<typeof OUTCOME> {
  cut?: Cut;
}

/** The provider's errors since its last good reply. */
const Failure = Type.Object({
  kind: Type.Enum(["overflow", "limit", "poisoned", "transient"]), // The latest error, classed by what can cure it.
  text: Text,
  count: Count, // Errors in a row.
  repeats: Count, // How many of those errors had the text of the latest.
  since: Real, // When the first of those errors came.
  retryAfter: Real, // The wait in seconds that the provider asked for.
  cured: Flag, // The context has shrunk since the latest error.
  compactions: Count, // Tries to shrink the context by a summary.
  handovers: Count, // Tries to shrink the context by a handover.
  stalls: Count, // Compactions that failed for a reason that may pass, such as an outage.
});
type Failure = Static<typeof Failure>;

/** A field of the state lives until the first of the events that its row names. */
type Lifetime =
  | "try" // An instruction goes out, for a new round or again.
  | "round" // A round is judged.
  | "command" // A `/loop` is accepted.
  | "start" // A loop that was off is turned on. That also ends the three above.
  | "terms" // The goal or the check is changed.
  | "check" // The check, or the figure that it is scored by, is changed.
  | "goal" // The goal has been met, or the loop is turned on with another.
  | "ever";

function field<Schema extends TSchema>(type: Schema, ...until: [Lifetime, ...Lifetime[]]) {
  return { type, until };
}
type FieldRows = Record<string, ReturnType<typeof field>>;
type StateOf<Rows extends FieldRows> = Fields<{ [Name in keyof Rows]: Rows[Name]["type"] }>;

const Owner = Type.Object({
  session: Text,
  pid: Count,
  birth: Text,
  boot: Type.Optional(Text),
  since: Count,
});

/** Each field starts as the first or the empty value of its type. Times are in ms since 1970. */
const FIELDS = {
  phase: field(Type.Enum(["off", "running", "stopping"]), "start"),
  wish: field(Type.Enum(["", "now", "pause"]), "command"), // How to stop: after the round, at once, or to pause.
  stopped: field(Text, "ever"), // The name of the last ending.
  goal: field(Text, "start"), // The goal as it was typed.
  options: field(Type.Object({}), "start"), // The options in force, without defaults. The plain loop has none.
  owner: field(Owner, "ever"), // The session and the process that drive the loop.
  base: field(Count, "start"), // The session's count of rounds when the user turned the loop on.
  startedAt: field(Count, "start"), // When the user turned the loop on.
  iteration: field(Count, "ever"), // The number of the latest round.
  open: field(Flag, "round"), // The latest round has yet to be judged.
  outcome: field(orNull(Type.Object(OUTCOME)), "try", "round"), // What that round did, once its run has ended.
  failure: field(orNull(Failure), "start"), // Set when a run ends in an error, and cleared by a good reply.
  restAt: field(Count, "start"), // When the latest wait began. Its length is derived from the counts.
  wokenAt: field(Count, "start"), // When the user last ended a wait.
  hints: field(Type.Array(Text), "start"), // The hints in the open or the coming instruction. Stored as `notes`.
  idle: field(Count, "start"), // Rounds in a row that did nothing new.
};
interface Options {}
interface State extends StateOf<typeof FIELDS> {
  stopped: Ending | "";
  options: Options;
  outcome: Outcome | null;
  hints: Hint[];
}
type Owner = State["owner"];
type Update = (state: State) => State;

const FORMAT = 1;

/** What is stored: any of the state's fields. A `whole` record replaces all that came before it. */
type StateRecord = Partial<State> & { v?: number; whole?: boolean };

interface Format {
  initial: State;
  options: string[];
  /** The initial values of the fields whose lifetime ends with one of these events. */
  resetsAt(...events: Lifetime[]): Partial<State>;
  isRecord(data: unknown): data is StateRecord;
}

function formatOf(rows: FieldRows & { options: { type: Type.TObject } }): Format {
  const types = Object.fromEntries(Object.entries(rows).map(([name, { type }]) => [name, type]));
  const record = Compile(Type.Partial(Type.Object({ ...types, v: Type.Literal(FORMAT), whole: Flag })));
  const initial = Create(Type.Object(types));
  const endsAt = (name: string, events: Lifetime[]) => rows[name]?.until.some((end) => events.includes(end));
  return {
    initial: initial as unknown as State,
    options: Object.keys(rows.options.type.properties),
    resetsAt: (...events) =>
      Object.fromEntries(Object.entries(initial).filter(([name]) => endsAt(name, events))),
    isRecord: (data): data is StateRecord => record.Check(data),
  };
}

/** JSON has no `undefined`, and the state must come back from the session as it went in. */
function defined<Shape extends object>(fields: Shape): Shape {
  const kept = {} as Shape;
  for (const key in fields) if (fields[key] !== undefined) kept[key] = fields[key];
  return kept;
}

// ── The seam ────────────────────────────────────────────────────────────────────────────────────

/**
 * Everything that the package does differently from the lone file, whose version is `plainFeatures`. `start` is given
 * this object once. Beyond it, a feature subscribes to Pi's events and to `LoopEvents`.
 */
interface Features {
  // What is stored
  format: Format;
  /** What the package adds to the log of a session that has no entry yet. */
  moreLog?: () => Partial<Log>;
  /** Sees each entry of the session after the log has. `change` is what it did to the state. */
  fold?(log: Log, entry: Pi.SessionEntry, change?: Partial<State>): void;
  /** The record that is written for a change of the state, if any. */
  record?(change: Partial<State>, before: State, after: State): Partial<State> | undefined;

  // What is decided
  /** Of the rows that apply to a state, the first gives the ending. */
  endings: Partial<Record<Ending, EndingRow>>;
  facts?(loop: Loop): Partial<Facts>;
  /** Work between two rounds, which goes before the plain loop's own step at that stage. */
  step?(stage: Stage, state: State, moment: Moment): Step | undefined;
  /** Whether slow work or a long wait may follow a round, so that the next one cannot begin in the same run. */
  pausesBetweenRounds?(state: State): boolean;
  wakeTime(state: State, facts: Facts): number;
  opened(state: State): State;
  read?(round: Round, seen: Evidence): Partial<Outcome>;
  judged(state: State, now: number): State;

  // What is said
  hints: HintRows;
  instruction?(state: State, window?: number): InstructionParts;
  /** Changes the messages that the model sees. For the cache to hold, a message must always be changed alike. */
  shape?: (messages: Message[], log: Log, on: boolean) => Message[];
  status(loop: Loop, doing?: string): string | undefined;
  banner(loop: Loop, start: Start): string;
  report(loop: Loop, end: End): void;

  // What is heard
  /** Takes a line of input if it is a command of the loop, and says whether it was. */
  take(loop: Loop, text: string): Promise<boolean>;
  hooks?(loop: Loop): void;
}

interface LoopEvents {
  heartbeat: []; // Four times a second, while the loop is on.
  shown: []; // The status line has been brought up to date.
  judged: [];
}

// ── Errors ──────────────────────────────────────────────────────────────────────────────────────

const CREDIT =
  /credit|\bbill(?:ing|ed)\b|\bbalance\b|payment|\btop(?: \w+)?.up\b|extra usage|insufficient.(?:funds|quota)|out of (?:\w+ )?(?:usage|budget)|spend(?:ing)? (?:limit|cap)/i;
const SIGN_IN = /\b(?:oauth|sso|sign.?in|log.?in|api.key|credentials?|unauthori[sz]ed|authenticat\w+)\b/i;
const LIMIT = /rate.?limit|too many requests|quota|usage.limit|throttl|per (?:min|hour|day)|please wait/i;
const CONTEXT =
  /\bcontext[ _-]?(?:window|length|size|limit|shift)|\b(?:input|prompt|conversation) (?:is )?too (?:long|large)/i;
const EXCESS =
  /exceed|too (?:long|large|many)|full|overflow|(?:long|larg|great)er than|disabled|reached|\bfit/i;
const REJECTED = [400, 413, 422];

function errorText(message: Ai.AssistantMessage): string {
  return message.errorMessage ?? "The context window is full.";
}

/** The HTTP status in an error's text. Pi's adapters put it in front, in brackets, or leave it in the body. */
function statusIn(text: string): number | undefined {
  const match = /^(?:[\w -]{0,60}\()?([45]\d\d)\b|\\?"code\\?": ?([45]\d\d)\b/.exec(text);
  return match ? Number(match[1] ?? match[2]) : undefined;
}

/** One request that is larger than a whole allowance cannot succeed by waiting. */
function exceedsAllowance(text: string): boolean {
  const figure = (name: string): number =>
    Number(new RegExp(String.raw`\b${name}:? (\d[\d,]{0,15})`, "i").exec(text)?.[1]?.replaceAll(",", ""));
  return /token|TPM/i.test(text) && figure("limit") > 0 && figure("requested") > figure("limit");
}

/** Corrects Pi's own reading, which takes some rate limits for overflow and misses some overflows. */
function errorKind(message: Ai.AssistantMessage, httpStatus?: number): Failure["kind"] {
  const text = errorText(message);
  if (message.stopReason === "length" || exceedsAllowance(text)) return "overflow";
  const status = httpStatus ?? statusIn(text) ?? 200;
  if (status === 429 || status === 402 || LIMIT.test(text) || CREDIT.test(text)) return "limit";
  if (Ai.isContextOverflow(message) || (CONTEXT.test(text) && EXCESS.test(text))) return "overflow";
  if (status < 400)
    return Ai.isRetryableAssistantError(message) || SIGN_IN.test(text) ? "transient" : "poisoned";
  return REJECTED.includes(status) ? "poisoned" : "transient";
}

/** Seconds to wait, from a header that holds either seconds or an HTTP date. */
function readRetryAfter(header: string | undefined, now: number): number {
  if (!header) return 0;
  const seconds = Number.isNaN(Number(header)) ? (Date.parse(header) - now) / 1000 : Number(header);
  return seconds > 0 ? seconds : 0;
}

const RESET_IN = new RegExp(
  String.raw`(?:again|retry|retrydelay|resets?|wait|requested)\W{1,6}(?:(?:in|after|for|about)\W{1,3}){0,2}` +
    String.raw`((?:\d[\d.]{0,12} ?${TIME_UNIT}(?![a-z])(?:,? (?:and )?)?){1,4})`,
  "i",
);

const RESET_AT =
  /(?:reset|again|access|until)\D{1,30}(\d{4}-\d\d-\d\d)(?:T| at | )([\d:.]{5,15}) ?(?:Z|UTC|GMT|([+-]\d\d:?\d\d))/i;
const RESET_EPOCH = /(?:ratelimit-reset|resets_at)\W{1,6}(\d{10})(?:\d{3})?\b/i;

/** Seconds until the time at which an error's text says that the limit ends; 0 if it names none. */
function readReset(text: string, now: number): number {
  const span = RESET_IN.exec(text)?.[1];
  if (span) return secondsIn(span) || 0;
  const [, day, time, zone = "Z"] = RESET_AT.exec(text) ?? [];
  const at = day ? Date.parse(`${day}T${time}${zone}`) : Number(RESET_EPOCH.exec(text)?.[1]) * 1000;
  return at > now ? (at - now) / 1000 : 0;
}

/** Pi keeps this many tokens of every context window free. */
const MARGIN_TOKENS = 4096;
const NEARLY_FULL = 0.75;
/** Characters of the longest reply that counts as next to nothing, and tokens of the shortest real one. */
const STUB = 300;
const REAL_REPLY_TOKENS = 256;

function isNearlyFull(tokens: number, window: number): boolean {
  return window > 0 && tokens >= NEARLY_FULL * (window - MARGIN_TOKENS);
}

/** Whether a reply stopped short because the window was full, and not at the model's own limit. */
function ranOutOfRoom(message: Ai.AssistantMessage, window = 0, maxTokens = 0): boolean {
  if (message.stopReason !== "length") return false;
  if (Ai.isContextOverflow(message, window)) return true;
  // A server that reports no usage has an output of 0 however much it wrote.
  const stub = message.usage.output <= 1 && JSON.stringify(message.content).length < STUB;
  const full = stub || isNearlyFull(Pi.calculateContextTokens(message.usage), window);
  return full && Ai.isRecoverableLength(message, maxTokens);
}

/** What the session does not record of one of Pi's runs: how it ended, and the details of its latest error. */
interface Run {
  started: boolean;
  working?: boolean; // The model has begun a turn, and has not yet ended its work.
  cut?: Cut;
  reachedBoundary?: boolean;
  silent?: boolean; // The latest reply made no tool call.
  refreshing?: boolean; // Pi has begun to refresh the cache in this turn, so a response may be to that.
  status?: number; // The HTTP status of the latest response, if that was an error.
  retryAt?: number; // When the provider asked to be tried again.
}

/** All that is known as a run ends. `rounds` reads the session's last rounds. */
type Evidence = Run & {
  log: Log;
  now: number;
  rounds: (count: number) => Round[];
  nearlyFull: () => boolean;
};

function readFailure(round: Round, { status, retryAt = 0, nearlyFull, now }: Evidence): Failure | null {
  const { errors, cured, compactions, handovers } = round;
  const last = errors.at(-1);
  if (!last || round.broken === "aborted") return null;
  // Token counts and request ids differ from one try to the next.
  const texts = errors.map(errorText).map(withoutFigures);
  const repeats = texts.filter((text) => text === texts.at(-1)).length;
  const text = errorText(last);
  const kind = errorKind(last, status);
  const unexplained = kind === "poisoned" && REJECTED.includes(status ?? statusIn(text) ?? 0);
  return {
    kind: unexplained && repeats > 1 && nearlyFull() ? "overflow" : kind,
    text: oneLine(text),
    count: errors.length,
    repeats,
    since: errors[0]?.timestamp ?? now,
    retryAfter: Math.max((retryAt - now) / 1000, readReset(text, now)),
    cured,
    compactions,
    handovers,
    stalls: 0,
  };
}

// ── Rounds ──────────────────────────────────────────────────────────────────────────────────────

const INSTRUCTION = "pi-loop-tick";
const HANDOVER = "pi-loop-handover";

/** The details that are stored with each instruction. */
interface Details {
  round: number;
  long?: true; // The goal is long, so the instruction's text only refers to it.
}

/** One round as the session recorded it, over all its tries. */
interface Round {
  number: number;
  sentAt: number;
  entries: Pi.SessionEntry[]; // The round's own entries, without what was said after it was closed.
  asked: number; // Calls that the model asked for.
  reply: string;
  tooLong?: boolean; // A reply stopped at the model's output limit.
  answered: boolean; // The model has replied to the latest try.
  finished: boolean; // The model has ended its turn with a reply that calls no tool.
  broken?: "error" | "aborted";
  closed: boolean; // The round has finished, or the user spoke after it broke off. What follows is not its work.
  errors: Ai.AssistantMessage[]; // Errors since the last good reply. The next two fields count from there too.
  compactions: number;
  handovers: number;
  cured: boolean; // A compaction followed the latest error.
  overflows: number; // How often a compaction followed an overflow in the round.
}

function detailsOf(entry: Pi.SessionEntry): Partial<Details> | undefined {
  if (entry.type !== "custom_message" || entry.customType !== INSTRUCTION) return undefined;
  return entry.details as Partial<Details> | undefined;
}

function isHandover(entry: Pi.SessionEntry): boolean {
  return entry.type === "compaction" && entry.details === HANDOVER;
}

function messagesIn(entries: Pi.SessionEntry[]): Message[] {
  return entries.flatMap((entry) => (entry.type === "message" ? [entry.message] : []));
}

/** A round as its instruction goes out, for the first time or again. */
function sentRound(number: number, sentAt: number, retried?: Round): Round {
  const trouble = { errors: [], compactions: 0, handovers: 0, cured: false, overflows: 0 };
  const anew = { reply: "", answered: false, finished: false, broken: undefined, closed: false };
  return { entries: [], asked: 0, ...trouble, ...retried, ...anew, number, sentAt };
}

function readReply(round: Round, message: Ai.AssistantMessage, full: boolean): void {
  // A long reply that fills even a fresh context counts as a finished round: no smaller context is to be had.
  const rambled = full && round.handovers > 0 && message.usage.output >= REAL_REPLY_TOKENS;
  if (message.stopReason === "error" || (full && !rambled)) {
    round.errors.push(message);
    round.broken = "error";
    round.cured = false;
  } else if (message.stopReason === "aborted") {
    round.broken = "aborted";
  } else {
    Object.assign(round, { errors: [], compactions: 0, handovers: 0 });
    if (round.closed) return;
    const calls = message.content.filter((block) => block.type === "toolCall").length;
    round.asked += calls;
    if (message.stopReason === "length") round.tooLong = true;
    round.broken = undefined;
    round.answered = true;
    round.reply = Ai.contentText(message.content);
    round.finished = round.closed = calls === 0;
  }
}

function readCompaction(round: Round, entry: Pi.SessionEntry): void {
  const error = round.errors.at(-1);
  if (!error) return;
  if (errorKind(error) === "overflow" && round.compactions + round.handovers === 0) round.overflows++;
  round.cured = true;
  round[isHandover(entry) ? "handovers" : "compactions"]++;
}

/** Groups consecutive entries of the session into rounds. A retry continues the round of its number. */
function readRounds(entries: Pi.SessionEntry[], contextWindow?: number, maxTokens?: number): Round[] {
  const rounds: Round[] = [];
  for (const entry of entries) {
    const number = detailsOf(entry)?.round;
    if (number !== undefined) {
      const retried = rounds.at(-1)?.number === number ? rounds.pop() : undefined;
      rounds.push(sentRound(number, Date.parse(entry.timestamp), retried));
    }
    const round = rounds.at(-1);
    if (!round) continue;
    const message = entry.type === "message" ? entry.message : undefined;
    if (message?.role === "user" && round.broken) round.closed = true;
    if (!round.closed) round.entries.push(entry);
    if (entry.type === "compaction") readCompaction(round, entry);
    if (message?.role === "assistant")
      readReply(round, message, ranOutOfRoom(message, contextWindow, maxTokens));
  }
  return rounds;
}

function readOutcome(round: Round, cut?: Cut): Outcome {
  const results = messagesIn(round.entries).filter((message) => message.role === "toolResult");
  const unfinished = round.broken === "error" ? "broke" : "interrupted";
  return {
    end: cut ? "cut" : round.finished ? "finished" : unfinished,
    cut,
    tools: round.asked,
    allFailed: results.length > 0 && results.every(({ isError }) => isError),
    compacted: round.overflows > 0,
    tooLong: round.tooLong,
  };
}

// ── Policy ──────────────────────────────────────────────────────────────────────────────────────

/** Waits in seconds, which double from `first` up to `most`. The slowdown stays within a five-minute prompt cache. */
const BACKOFF = { first: 5, most: 60 };
const SLOWDOWN = { first: 2, most: 240 };
const LONGEST_RETRY_AFTER = 900;
/** The loop begins to slow down after this many idle rounds in a row. */
const IDLE_ROUNDS = 3;
/** The most tries to cure an overflow: handovers, overflows in one round, and compactions that were cancelled. */
const CURES = { handovers: 2, inARound: 3, cancelledCompactions: 3 };

/** What `next` needs to know besides the state. Times are in ms since 1970. */
interface Facts {
  now: number;
  running?: boolean; // A round is under way.
  answering?: boolean; // Between two rounds, Pi is at work on a message.
  asking?: boolean; // The round or that answer is about to make a request.
  cuts?: "now" | "request"; // A limit cuts the round short: at once, or at its next request.
  queued?: boolean; // An abort has stranded a message of the user's in Pi's queue.
  since: number; // When this process took the loop over.
  epoch: number; // Changes whenever a run or a wait may have let someone else touch the files. It never repeats.
  notBefore: number; // The end of the wait after a restore or Esc.
  trouble?: string; // Why the session cannot be saved or the project reached.
}

/** The facts, and what `next` has derived from them. An immediate stop or a storage fault sets `skipSlowWork`. */
interface Moment extends Facts {
  ending?: Ending;
  skipSlowWork: boolean;
  wakesAt: number;
}

/** The points between two rounds at which a feature can do work: after the run, after the wait, and last of all. */
type Stage = "afterRun" | "afterWait" | "beforeInstruction";

interface TaskStep {
  do: "task";
  name: string;
  /** The status line's word for a slow task. A message or a stop aborts such a task; any other runs to its end. */
  doing?: string;
  /** The task is done before the next request, even one that answers the user. */
  urgent?: boolean;
  run(loop: Loop, signal: AbortSignal): Promise<Update | void>;
}

type Step =
  | TaskStep
  | { do: "work" | "cut" | "judge" | "deliver" | "send" }
  | { do: "update"; name: string; update: Update }
  | { do: "handOver"; run: (loop: Loop) => void }
  | { do: "wait"; until: number }
  | { do: "stop"; ending: Ending };

interface EndingRow {
  says: string;
  when?: (state: State, facts: Facts) => boolean;
  /** What the ending leaves to be resumed: the whole loop ("on"), or only its round ("open"). */
  leaves?: "on" | "open";
}

const PLAIN_ENDINGS = {
  asked: { says: "you stopped it", when: ({ phase }): boolean => phase !== "running" },
  overflow: {
    says: "even a fresh context does not fit",
    when: (state): boolean => needsRoom(state) && (state.failure?.handovers ?? 0) >= CURES.handovers,
  },
  forked: { says: "this session is a fork of the one that ran it. /loop turns it on here" },
  goalless: { says: "its goal could not be read from the session. /loop <goal> turns it on" },
} satisfies Record<string, EndingRow>;

const isOver = (outcome: Outcome | null): boolean => outcome?.end === "finished" || outcome?.end === "cut";
const needsRoom = ({ failure }: State): boolean => failure?.kind === "overflow" && !failure.cured;

function doubled(series: { first: number; most: number }, count: number): number {
  return count < 1 ? 0 : Math.min(series.first * 2 ** (count - 1), series.most);
}

// The one decision

/** Decides the next step, which may be to end. The driver performs it, records the result and asks again. */
function next(state: State, facts: Facts, features: Features): Step {
  const endings = Object.keys(features.endings) as Ending[];
  const ending = endings.find((name) => features.endings[name]?.when?.(state, facts));
  const atOnce = state.wish === "now" || facts.cuts === "now";
  const cutShort = atOnce || (facts.asking && facts.cuts === "request");
  const skipSlowWork = atOnce || Boolean(facts.trouble);
  if (facts.running) return { do: cutShort || skipSlowWork ? "cut" : "work" };
  if (facts.answering && cutShort) return { do: "cut" };
  const wakesAt = features.wakeTime(state, facts);
  const step = betweenRounds(state, { ...facts, ending, skipSlowWork, wakesAt }, features);
  // An answer may finish, as a round may. Until then the loop stays on, and so do its limits.
  return facts.answering && step.do === "stop" ? { do: "work" } : step;
}

function betweenRounds(state: State, moment: Moment, features: Features): Step {
  const { ending, trouble, now } = moment;
  if (trouble && !ending) return { do: "wait", until: now + BACKOFF.first * 1000 };
  const task = features.step?.("afterRun", state, moment);
  if (task) return task;
  if (isOver(state.outcome)) return { do: "judge" };
  if (!ending) return beforeRound(state, moment, features);
  const abandoned = state.outcome?.tools && !features.endings[ending]?.leaves;
  return abandoned ? { do: "update", name: "close", update: closed } : { do: "stop", ending };
}

function beforeRound(state: State, moment: Moment, features: Features): Step {
  const { now, notBefore, queued, wakesAt } = moment;
  if (now < notBefore) return { do: "wait", until: notBefore };
  if (queued) return { do: "deliver" };
  if (now < wakesAt) return { do: "wait", until: wakesAt };
  return (
    features.step?.("afterWait", state, moment) ??
    cureFor(state) ??
    features.step?.("beforeInstruction", state, moment) ?? { do: "send" }
  );
}

/** An overflow gets one summary. Where that does not help, a handover takes the history's place. */
function cureFor(state: State): Step | undefined {
  if (!state.failure || !needsRoom(state)) return undefined;
  return state.failure.compactions + state.failure.handovers === 0
    ? { do: "task", name: "compact", doing: "compacting…", run: compact }
    : { do: "handOver", run: handOverGoal };
}

/** Seconds between the latest round or error and the next instruction. */
function waitSeconds({ failure, open, idle }: State): number {
  if (!failure) return open ? 0 : doubled(SLOWDOWN, idle - IDLE_ROUNDS + 1);
  if (failure.kind === "overflow") return failure.cured ? 0 : doubled(BACKOFF, failure.stalls);
  return Math.max(doubled(BACKOFF, failure.count), Math.min(failure.retryAfter, LONGEST_RETRY_AFTER));
}

/** When the latest wait ends or ended; 0 if there was none. A message and a restart both end it early. */
function endOfWait(state: State, { since }: Facts, seconds = waitSeconds(state)): number {
  const { restAt, wokenAt } = state;
  if (wokenAt > restAt) return Math.max(wokenAt, since);
  if (since >= restAt) return since;
  return seconds && restAt + seconds * 1000;
}

// What each result does to the state

function withHint(state: State, hint: Hint | false): State {
  return hint && !state.hints.includes(hint) ? { ...state, hints: [...state.hints, hint] } : state;
}

/** The state of a loop that was off. Fields that this copy does not know are dropped, and round numbers go on. */
function begunAnew(state: State, format: Format, now: number): State {
  const known = Object.fromEntries(Object.entries(state).filter(([name]) => name in format.initial));
  const resets = format.resetsAt("try", "round", "command", "start");
  return { ...format.initial, ...known, ...resets, base: state.iteration, startedAt: now };
}

/** The state once the user has spoken: the wait is over, and idle rounds are counted anew. */
function woken(state: State, now: number): State {
  return { ...state, wokenAt: Math.max(now, state.restAt + 1), idle: 0 };
}

/** The state once the next instruction goes out. */
function opened(state: State, format: Format): State {
  return {
    ...state,
    ...format.resetsAt("try"),
    iteration: state.iteration + (state.open ? 0 : 1),
    open: true,
  };
}

/** The state once a run is over: the provider's failure, and the round's outcome if it has none yet. */
function afterRun(seen: Evidence, features: Features): State {
  const before = seen.log.state;
  const [latest] = seen.rounds(1);
  const isSent = latest?.number === before.iteration && latest.number > before.base;
  const round = isSent ? latest : sentRound(before.iteration, seen.now);
  const failure = readFailure(round, seen);
  const known = failure?.count === before.failure?.count && failure?.cured === before.failure?.cured;
  const state = known ? before : { ...before, failure, restAt: failure ? seen.now : before.restAt };
  if (!state.open || state.outcome) return state;

  // A tool can end a run, and with it the round, without a last reply.
  if (round.answered && !round.broken && seen.reachedBoundary) round.finished = true;
  const hopping = failure?.kind === "overflow" && round.answered && round.overflows >= CURES.inARound;
  const ownCut = seen.cut === "error" || seen.cut === "stopped" ? undefined : seen.cut;
  const cut = ownCut ?? (hopping ? "overflowing" : undefined);
  const outcome = defined({
    ...readOutcome(round, cut),
    ...features.read?.(round, { ...seen, cut }),
  });
  if (isOver(outcome)) return { ...state, outcome };
  const hints = state.hints.filter((hint) => !features.hints[hint]?.once);
  return withHint({ ...state, outcome, hints }, retryHint(outcome, failure, round.answered));
}

/** The hint for a retry. If the model never saw the first try, there is none, and the request stays the same. */
function retryHint({ end }: Outcome, failure: Failure | null, answered: boolean): Hint | false {
  if (!failure) return end === "interrupted" && "interrupted";
  return failure.kind === "overflow" ? "compacted" : answered && "error";
}

/** A round that broke off will not be taken up again, so its work is judged as it stands. */
function closed(state: State): State {
  return { ...state, outcome: state.outcome && { ...state.outcome, end: "cut", cut: "stopped" } };
}

/** The state after a compaction. A `complaint` that may pass is waited out; after any other, a handover follows. */
function afterCompaction(state: State, complaint: string | undefined, now: number): State {
  const { failure } = state;
  if (!failure) return state;
  const errorMessage = complaint?.replace(/^.*?failed: /, "");
  const kind = errorKind({ stopReason: "error", errorMessage } as Ai.AssistantMessage);
  const cancelled = complaint === "Compaction cancelled" && failure.stalls < CURES.cancelledCompactions;
  if (complaint && (cancelled || kind === "limit" || kind === "transient")) {
    return { ...state, restAt: now, failure: { ...failure, stalls: failure.stalls + 1 } };
  }
  return {
    ...state,
    failure: { ...failure, cured: !complaint, compactions: failure.compactions + 1, stalls: 0 },
  };
}

function afterHandover(state: State): State {
  const { failure } = state;
  return {
    ...state,
    restAt: 0,
    failure: failure && { ...failure, cured: true, handovers: failure.handovers + 1 },
  };
}

/** The state once a round is over. The hints for the next instruction are picked after this. */
function afterRound(state: State, format: Format, now: number): State {
  const idle = state.outcome?.tools === 0 ? state.idle + 1 : 0;
  return { ...state, ...format.resetsAt("round"), restAt: now, idle };
}

function hintsAfter(round: RoundResult, state: State, rows: HintRows): Hint[] {
  return (Object.keys(rows) as Hint[]).filter((hint) => rows[hint]?.when?.(round, state));
}

function ended(state: State, ending: Ending, { endings, format }: Features): State {
  const leaves = endings[ending]?.leaves;
  const released = { ...state, owner: { ...state.owner, pid: 0 } };
  if (leaves === "on") return released;
  const round = leaves ? {} : format.resetsAt("round");
  return { ...released, ...round, phase: "off", wish: "", stopped: ending };
}

// ── Words ───────────────────────────────────────────────────────────────────────────────────────

// For the model

const DEFAULT_GOAL =
  "carry on the work of this conversation, or find the most valuable improvement in this project";
/** The most characters of a goal, and of a goal that every instruction repeats in full. */
const LONGEST_GOAL = 100_000;
const SHORT_GOAL = 600;
const GOAL_ABOVE = "(unchanged: see its full text above)";
const WORK_RULES = [
  "Start the most valuable next step now. Never ask permission, restate the plan or end on a question; if unsure, assume and say so.",
  "Produce something real: an edit, a command, a verified result.",
  "Verify your work; report results briefly.",
];
/** This follows the rules, because a small model that reads rules last answers them in words. */
const CALL_TO_ACT = "Use your tools.";

const endlessRules = (until = "the user's stop commands end"): string[] => [
  "Keep to the goal. If nothing worthwhile is left, say so, with no call for show.",
  `Only ${until} this loop. Never ask to go on.`,
];

/** All that is known of a round that is over. */
interface RoundResult extends Outcome {}

interface HintRow {
  says: string | ((state: State, window?: number) => MaybeText);
  /** Whether the hint follows this round. A hint without `when` is added to a retry. */
  when?: (round: RoundResult, state: State) => unknown;
  once?: true; // The hint is not repeated in a retry.
}
type HintRows = Partial<Record<Hint, HintRow>>;

const PLAIN_HINTS = {
  overflowing: {
    says: "Your context overflowed again and again. Read and print only a few lines at a time.",
    when: ({ cut }) => cut === "overflowing",
  },
  tooLong: {
    says: "A reply of the last round stopped at your output limit, and the rest was lost. Think less before you act, and write large files in smaller parts.",
    when: ({ tooLong }) => tooLong,
  },
  toolless: {
    says: "⚠ The last round made no tool call, so nothing in its reply was saved or run. If work is left, start with a tool call.",
    when: ({ cut, tools, tooLong }) => !cut && tools === 0 && !tooLong,
  },
  failed: {
    says: "✗ Every tool call of the last round failed. Find the cause first.",
    when: ({ cut, allFailed, tooLong }) => !cut && allFailed && !tooLong,
  },
  compacted: {
    says: "The context was compacted. Pick up without redoing finished work.",
    when: ({ compacted }) => compacted,
  },
  error: { says: "The last attempt ended in an error on the way to you. Pick up where you stopped." },
  interrupted: { says: "You were interrupted. Pick up where you stopped." },
} satisfies Record<string, HintRow>;

function hintText(row: HintRow | undefined, state: State, window?: number): MaybeText {
  return typeof row?.says === "function" ? row.says(state, window) : row?.says;
}

/**
 * What an instruction has below the goal, in this order. The rules follow the report, because a small model that reads
 * a report last only talks about it. Hints come last, so that a retry which adds one still begins like the first try.
 */
interface InstructionParts {
  report?: MaybeText;
  rules?: string[];
  advice?: string;
  hints?: Hint[];
}

/** The text that starts a round. */
function instruction(state: State, features: Features, window?: number): string {
  const parts = features.instruction?.(state, window) ?? {};
  const { rules = [...WORK_RULES, ...endlessRules()], advice = CALL_TO_ACT, hints = state.hints } = parts;
  return joinTruthy(
    "\n\n",
    `Loop round ${state.iteration}. Goal:\n${state.goal.length > SHORT_GOAL ? GOAL_ABOVE : state.goal}`,
    parts.report,
    rules.map((rule, i) => `${i + 1}. ${rule}`).join("\n"),
    advice,
    ...hints.map((hint) => hintText(features.hints[hint], state, window)),
  );
}

const GOAL_HEADING = "## Goal\n";

// For the user

const ESC_HINT = "Esc does not stop the loop. /loop-off-now does.";
const HELD_UP = "The loop waits, and sends nothing, until this is mended:";
/** Print mode in the user's shell. Git Bash, which sets MSYSTEM, would take /loop for a path. */
const PI_PRINT = `${process.env.MSYSTEM ? "MSYS_NO_PATHCONV=1 " : ""}pi -p`;
const RESUME = `Resume with: ${PI_PRINT} --continue /loop`;
const UNREADABLE =
  "A record of the loop is damaged or from a newer version, so a limit or a stop may be lost. The loop stays off until you give it a goal again: /loop <goal> [options]";
const IN_THE_PACKAGE = `the pi-loop package, and this is its index.ts alone. Delete ${import.meta.filename}, which would hide the package, and run: pi install git:<pi-loop's URL>`;

const countdown = (seconds: number): string => `↻ ${Math.max(1, Math.ceil(seconds))}s`;

interface Tools {
  count: number;
  failed: number;
  ms: number;
}

/** `doing` is a wait's countdown, or the word for a slow task. */
function statusLine(state: State, tools: Tools, doing?: string, tag = `∞ loop #${state.iteration}`): string {
  const { phase, hints } = state;
  const activity = phase === "stopping" && doing !== WAITING ? "finishing…" : doing;
  const showTools = !activity && tools.count > 0;
  const sign = hints.includes("toolless") ? "⚠" : hints.includes("failed") && "✗";
  const failed = tools.failed > 0 && `(${tools.failed} failed)`;
  const time = tools.ms >= 1000 && `${(tools.ms / 1000).toFixed(1)}s`;
  return joinTruthy(
    " · ",
    joinTruthy(" ", tag, activity, !showTools && phase === "running" && sign),
    showTools && joinTruthy(" ", plural(tools.count, "tool"), failed, time),
  );
}

const WAITING = "waiting for you";

/** How the loop has come to be on. `replaced` is the goal that it had until now. */
interface Start {
  resumed: boolean;
  replaced?: string;
}

function banner({ goal }: State, { resumed, replaced }: Start, soFar?: string): string {
  return joinTruthy(
    "\n",
    `The loop is ${resumed ? joinTruthy(", ", "resumed", soFar) : "on"}. /loop-off stops it.`,
    `Goal: ${oneLine(goal)}`,
    replaced && `It replaces: ${oneLine(replaced)}`,
  );
}

/** An ending, the state just before it, and what else the user has to know. */
interface End {
  ending: Ending;
  state: State;
  detail: string;
}

const modelName = (model: Model): string => `${model.provider}/${model.id}`;

function overflowAdvice({ failure }: State, model?: Model): string {
  const window =
    model &&
    `The window of ${modelName(model)} is ${model.contextWindow} tokens, of which Pi keeps ${MARGIN_TOKENS} free.`;
  const cure =
    "Give the model a larger window (contextWindow in models.json, and on its server), choose another, or shorten the goal.";
  return joinTruthy("\n", failure?.text, joinTruthy(" ", window, cure));
}

// ── Context ─────────────────────────────────────────────────────────────────────────────────────

const RETIRED = "Continue.";
type Instruction = Extract<Message, { role: "custom" }> & { details?: Details };

function isInstruction(message: Message | undefined): message is Instruction {
  return message?.role === "custom" && message.customType === INSTRUCTION;
}

/**
 * Whether this is the user message that the loop stores only to make Pi write a new session to disk. Older sessions do
 * not mark it. There it is the `/loop` message that directly follows an instruction.
 */
function isOpener(message: Message, previous?: Message): boolean {
  if (message.role !== "user") return false;
  return (
    "opener" in message || (isInstruction(previous) && Ai.contentText(message.content).startsWith("/loop "))
  );
}

function goalAt({ goals, state }: Pick<Log, "goals" | "state">, time: number): string {
  return goals.findLast(({ at }) => at <= time)?.text ?? state.goal;
}

function spelledOut(content: Instruction["content"], goal: string): string {
  return Ai.contentText(content).replace(GOAL_ABOVE, () => goal);
}

const NO_REPLY = { type: "text", text: "(no reply)" } as const;

function isSubstance(block: Ai.AssistantMessage["content"][number]): boolean {
  return block.type === "toolCall" || (block.type === "text" && block.text.trim() !== "");
}

/** The messages without failed replies. An empty reply gets a text, as dropping it would leave two user turns. */
function conversation(messages: Message[]): Message[] {
  const kept: Message[] = [];
  for (const message of messages) {
    if (isOpener(message, kept.at(-1))) continue;
    if (message.role !== "assistant") kept.push(message);
    else if (message.stopReason !== "error" && message.stopReason !== "aborted") {
      const { content } = message;
      kept.push(content.some(isSubstance) ? message : { ...message, content: [...content, NO_REPLY] });
    }
  }
  return kept;
}

function summaryIn(messages: Message[]): Message | undefined {
  const first = messages.find(({ role }) => role !== "system");
  return first?.role === "compactionSummary" ? first : undefined;
}

/** Shortens to "Continue." the instructions of rounds up to `base`, and of those over by the last compaction. */
function retire(messages: Message[], base: number): Message[] {
  const cutAt = summaryIn(messages)?.timestamp ?? 0;
  if (cutAt === 0 && (messages.find(isInstruction)?.details?.round ?? 0) > base) return messages;
  const old = messages.filter((message) => message.timestamp < cutAt && message.role !== "system");
  const last = old.at(-1);
  const over = last?.role === "assistant" && last.stopReason !== "toolUse";
  const inFlight = over ? undefined : old.findLast(isInstruction);
  return messages.map((message) => {
    if (!isInstruction(message)) return message;
    const current = message.timestamp >= cutAt || message === inFlight;
    if (current && (message.details?.round ?? 0) > base) return message;
    return { ...message, content: RETIRED, details: undefined };
  });
}

/** Drops an unanswered instruction in favour of its retry or, once it is retired, of the user's message. */
function supersede(messages: Message[]): Message[] {
  const kept: Message[] = [];
  let unanswered = -1;
  const endTurn = (): void => {
    const retired = !(kept[unanswered] as Instruction).details;
    if (retired && kept[unanswered + 1]?.role === "user") kept.splice(unanswered, 1);
    unanswered = -1;
  };
  for (const message of messages) {
    if (unanswered >= 0 && message.role === "assistant") endTurn();
    if (!isInstruction(message)) kept.push(message);
    else if (unanswered >= 0) kept[unanswered] = message;
    else unanswered = kept.push(message) - 1;
  }
  if (unanswered >= 0) endTurn();
  return kept;
}

type Summary = Extract<Message, { role: "compactionSummary" }>;

/** Makes sure that a summary holds the goal, unless the instruction that follows it does. */
function summaryWith(goal: string, message: Summary, following?: Message): Summary {
  const { summary } = message;
  if (!summary.includes(goal)) return { ...message, summary: `${summary}\n\n## The goal, in full\n${goal}` };
  const repeated = isInstruction(following) && following.details && !following.details.long;
  if (!repeated || !summary.startsWith(GOAL_HEADING + goal)) return message;
  return {
    ...message,
    summary: `${GOAL_HEADING}(see the next instruction)${summary.slice(GOAL_HEADING.length + goal.length)}`,
  };
}

/** Spells each goal out once: a long one in its first instruction, and that of an ended loop without the rules. */
function supplyGoal(messages: Message[], log: Pick<Log, "goals" | "state">, on: boolean): Message[] {
  const { startedAt } = log.state;
  let shown: string | undefined;
  return messages.map((message, i) => {
    if (message.role === "compactionSummary") {
      const goal = goalAt(log, message.timestamp);
      const current = on && message.timestamp >= startedAt;
      if (current || message.summary.includes(goal)) shown = goal;
      const following = messages.slice(i + 1).find(({ role }) => role !== "system");
      return current ? summaryWith(goal, message, following) : message;
    }
    if (!isInstruction(message)) return message;
    const before = shown;
    shown = goalAt(log, message.timestamp);
    if (shown === before) return message;
    if (!message.details) return { ...message, content: `Work on this goal:\n${shown}` };
    return message.details.long ? { ...message, content: spelledOut(message.content, shown) } : message;
  });
}

/** Claude signs its thinking together with all that came before. `loopView` identifies how that was rewritten. */
type Signed = Ai.AssistantMessage & { loopView?: number };

function isSigned(message: Message): message is Signed {
  if (message.role !== "assistant" || !message.content.some(({ type }) => type === "thinking")) return false;
  return /claude/i.test(`${message.model} ${message.responseModel}`) && !message.api.includes("responses");
}

/** A number for how a message was rewritten. The sum over all messages identifies one view of a history. */
function rewriting(message: Message, stored: Set<Message>): number {
  return stored.has(message) ? 0 : (message.timestamp % 1e6) + JSON.stringify(message).length;
}

/** Leaves out thinking whose history has been rewritten since, as Claude would refuse the request. */
function withoutStaleThinking(shaped: Message[], messages: Message[]): Message[] {
  if (!shaped.some(isSigned)) return shaped;
  const [stored, cutAt] = [new Set(messages), summaryIn(messages)?.timestamp ?? 0];
  let view = 0;
  return shaped.map((message) => {
    const stale = isSigned(message) && ((message.loopView ?? 0) !== view || message.timestamp < cutAt);
    const sent = stale
      ? { ...message, content: message.content.filter(({ type }) => type !== "thinking") }
      : message;
    view += rewriting(sent, stored);
    return sent;
  });
}

const NO_USAGE = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };

function fillerReply(before: Message): Ai.AssistantMessage {
  const text = before.role === "compactionSummary" ? "Understood." : NO_REPLY.text;
  const usage = { ...NO_USAGE, totalTokens: 0, cost: { ...NO_USAGE, total: 0 } };
  const source = { api: "pi-loop", provider: "pi-loop", model: "pi-loop", timestamp: before.timestamp };
  return { role: "assistant", content: [{ type: "text", text }], stopReason: "stop", usage, ...source };
}

/**
 * Strict chat templates reject a user turn that follows another, or a tool's result. A reply goes between
 * the two, since merging them would change a message that the provider has cached.
 */
function alternate(messages: Message[]): Message[] {
  const kept: Message[] = [];
  let unanswered: Message | undefined;
  for (const message of messages) {
    const sent =
      message.role !== "system" && !(message.role === "bashExecution" && message.excludeFromContext);
    const isUserTurn = sent && message.role !== "assistant" && message.role !== "toolResult";
    if (isUserTurn && unanswered) kept.push(fillerReply(unanswered));
    kept.push(message);
    const closes = message.role === "assistant" && message.content.every(({ type }) => type !== "toolCall");
    if (sent) unanswered = closes ? undefined : message;
  }
  return kept;
}

/**
 * What the model sees, while the loop is `on` or not. Each step depends only on what came
 * before a message, so a longer history begins like a shorter one and the provider's cache holds.
 */
function shapeContext(messages: Message[], log: Log, on: boolean, shape?: Features["shape"]): Message[] {
  if (!on && log.goals.length === 0 && !messages.some(isInstruction)) return messages;
  const turns = supersede(retire(conversation(messages), on ? log.state.base : Infinity));
  const withGoal = supplyGoal(turns, log, on);
  return withoutStaleThinking(alternate(shape?.(withGoal, log, on) ?? withGoal), messages);
}

// ── Store ───────────────────────────────────────────────────────────────────────────────────────

const STATE_ENTRY = "pi-loop-state";

/** All that the loop knows of a session: a fold of its entries. */
interface Log {
  state: State;
  goals: { at: number; text: string }[];
  onDisk: boolean; // Pi writes a session to disk only once it holds a user or assistant message.
  damaged: boolean; // A record that could not be read came after the user last gave a goal.
}

function emptyLog({ format, moreLog }: Features): Log {
  return { state: format.initial, goals: [], onDisk: false, damaged: false, ...moreLog?.() } as Log;
}

function isStateEntry(entry: Pi.SessionEntry): entry is Pi.CustomEntry {
  return entry.type === "custom" && entry.customType === STATE_ENTRY;
}

const fromJson = (text: string): unknown => attempt(() => JSON.parse(text));

/** The field `hints` is stored under its first name. */
function renamed(record: unknown, from: string, to: string): unknown {
  if (!record || typeof record !== "object" || !(from in record)) return record;
  return Object.fromEntries(Object.entries(record).map(([key, value]) => [key === from ? to : key, value]));
}

function foldRecord(log: Log, stored: unknown, at: number, format: Format): Partial<State> | undefined {
  const data = renamed(stored, "notes", "hints");
  if (!format.isRecord(data)) {
    log.damaged = true;
    return undefined;
  }
  const { v: _format, whole, ...change } = data;
  if (change.goal !== undefined) {
    log.goals.push({ at, text: change.goal });
    log.damaged = false;
  }
  log.state = { ...(whole ? format.initial : log.state), ...change };
  return change;
}

function fold(log: Log, entry: Pi.SessionEntry, features: Features): void {
  const record = isStateEntry(entry) ? entry : recordInInstruction(entry, log.state);
  const change = record && foldRecord(log, record.data, Date.parse(entry.timestamp), features.format);
  const role = entry.type === "message" && entry.message.role;
  if (role === "user" || role === "assistant") log.onDisk = true;
  features.fold?.(log, entry, change);
}

/** Reads a whole session. An entry without its parent shows that a line was lost; a torn last line has no child. */
function foldAll(entries: Pi.SessionEntry[], features: Features): Log {
  const log = emptyLog(features);
  const ids = new Set(entries.map(({ id }) => id));
  for (const entry of entries) {
    if (entry.parentId && !ids.has(entry.parentId) && log.state.phase !== "off") log.damaged = true;
    fold(log, entry, features);
  }
  return log;
}

/** A path without links, and in the case that the disk has. One that does not exist stays as it is. */
const realPath = (path: string): string => attempt(() => fs.realpathSync.native(path)) ?? path;
const statOf = (path: string): fs.Stats | undefined =>
  attempt(() => fs.statSync(path, { throwIfNoEntry: false }));

const isFile = (path: string): boolean => statOf(path)?.isFile() ?? false;

function entriesIn(file = ""): Pi.SessionEntry[] {
  if (!isFile(file)) return [];
  return Pi.parseSessionEntries(fs.readFileSync(file, "utf8")).filter((entry) => entry.type !== "session");
}

/** The record that turns one state into another. */
function recordOf(before: State, after: State, features: Features): Partial<State> | undefined {
  const changed = (Object.keys(after) as (keyof State)[]).filter(
    (key) => after[key] !== before[key] && !isDeepStrictEqual(after[key], before[key]),
  );
  if (changed.length === 0) return undefined;
  const keys = ["phase", "iteration", ...changed] as const;
  const change = Object.fromEntries(keys.map((key) => [key, after[key]]));
  return features.record ? features.record(change, before, after) : change;
}

/** Older sessions keep a round's record in its instruction, as JSON. A separate record of that round wins. */
function recordInInstruction(entry: Pi.SessionEntry, { iteration }: State): { data: unknown } | undefined {
  const { round = 0, state }: Partial<Details> & { state?: string } = detailsOf(entry) ?? {};
  return state && round > iteration ? { data: fromJson(state) } : undefined;
}

// Who drives the loop

const fromProc = (path: string) => attempt(() => fs.readFileSync(`/proc/${path}`, "utf8").trim());

/** The clock and the uptime drift apart when a virtual machine sleeps, so neither can tell a reboot. */
const bootId = (): string | undefined => fromProc("sys/kernel/random/boot_id");

/** The start time of a process, which tells it from a later one with its pid. Empty if it cannot be read. */
function birthOf(pid: number): string {
  const fields = fromProc(`${pid}/stat`)?.split(") ").at(-1)?.split(" ");
  if (fields) return fields[0] === "Z" ? "dead" : (fields[19] ?? "");
  const options = { env: { ...process.env, TZ: "UTC", LC_ALL: "C" }, stdio: "pipe" } as const;
  const started = attempt(() => execFileSync("ps", ["-o", "lstart=", "-p", `${pid}`], options));
  return started?.toString().replace(/\W/g, "") ?? "";
}

/** Windows has no /proc or `ps`. There the owner listens on a pipe of this name, which goes with the process. */
const pipeOf = (pid: number, birth: string): string => String.raw`\\.\pipe\pi-loop-${pid}-${birth}`;

function thisPi({ sessionManager }: Pi.ExtensionContext): Owner {
  const { pid } = process;
  const birth = WINDOWS ? `${Math.round(performance.timeOrigin)}` : birthOf(pid);
  const server = WINDOWS ? createServer((socket) => socket.destroy()).unref() : undefined;
  server?.on("error", () => {}).listen(pipeOf(pid, birth)); // From the second call on, the name is in use.
  return defined({ session: sessionManager.getSessionId(), pid, birth, boot: bootId(), since: Date.now() });
}

function isOtherLivePi({ pid, birth, boot }: Owner): boolean {
  if (!pid || pid === process.pid || (boot && boot !== bootId())) return false;
  if (!WINDOWS) return attempt(() => process.kill(pid, 0)) === true && birthOf(pid) === birth;
  try {
    fs.closeSync(fs.openSync(pipeOf(pid, birth), "r"));
    return true;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code !== "ENOENT";
  }
}

/** Tells other Pis where a loop is, even if its session is elsewhere, damaged or unsaved. */
interface Address {
  cwd: string;
  file: string; // The path of the session's file.
  owner: Owner;
  stands?: "on" | "paused" | "preparing" | "off"; // A loop that is "on" has yet to end, even if its Pi is down.
  lone?: boolean; // The loop runs from this file alone, and so takes no command from another Pi.
}

const addressBook = (name = ""): string => join(Pi.getAgentDir(), "sessions", "pi-loop", name);

function addressOf({ cwd, sessionManager }: Pi.ExtensionContext, owner: Owner): Address {
  return { cwd, file: sessionManager.getSessionFile() ?? addressBook(sessionManager.getSessionId()), owner };
}

/** Two projects may use one session id, so the name also has a hash of the session's path. */
const addressFile = ({ owner, file }: Address): string =>
  addressBook(`${owner.session}-${hash("sha1", file).slice(0, 8)}`);

/** A failure is ignored: a Pi that opens the session itself still finds the loop. */
function writeAddress(address: Address): void {
  const path = addressFile(address);
  attempt(() => {
    fs.mkdirSync(addressBook(), { recursive: true });
    fs.writeFileSync(`${path}.${process.pid}`, JSON.stringify(address));
    fs.renameSync(`${path}.${process.pid}`, path);
  });
}

/** Reads and writes the loop's entries in the session. `state` runs ahead of `log.state` until it is saved. */
class Store {
  log: Log;
  state: State;
  fault?: string; // Why the last save failed.
  private readonly folded: WeakSet<Pi.SessionEntry>;
  private readonly pi: Pi.ExtensionAPI;
  private readonly session: Pi.ExtensionContext["sessionManager"];
  private readonly features: Features;

  /** Reads every branch: on the current one alone, `/tree` could bring back a stopped loop. */
  constructor({ pi, ctx, features }: Loop) {
    this.pi = pi;
    this.session = ctx.sessionManager;
    this.features = features;
    const entries = this.session.getEntries();
    this.folded = new WeakSet(entries);
    this.log = foldAll(entries, features);
    this.state = this.log.state;
  }

  /** Why this copy must not run the stored loop: it might lose a limit, a guard or a stop. */
  get whyItStaysOff(): string | undefined {
    if (this.log.damaged) return UNREADABLE;
    const known = this.features.format.options;
    const unknown = Object.keys(this.state.options).filter((name) => !known.includes(name));
    if (unknown.length === 0) return undefined;
    return `The stored loop has --${unknown.join(", --")}, which this copy of pi-loop does not know, so it stays off here. Options need the whole package, in a version that has them. /loop <goal> starts a new loop without them.`;
  }

  /** The log, with the entries that Pi has added since the last call. */
  current(): Log {
    for (const entry of this.latest((later) => !this.folded.has(later))) {
      this.folded.add(entry);
      fold(this.log, entry, this.features);
    }
    return this.log;
  }

  /** Reads the session's file again, which another Pi may have added to. */
  reread(): void {
    this.current();
    const entries = this.fault ? [] : entriesIn(this.session.getSessionFile());
    if (entries.length === 0) return;
    this.log = foldAll(entries, this.features);
    this.state = this.log.state;
  }

  update(change: Update): void {
    this.state = change(this.state);
  }

  /** Stores what has changed. It never throws, as a stop must hold even unsaved; the next save makes up for it. */
  save(repeated?: Partial<State>): void {
    this.writing(() => {
      const { state: stored, damaged } = this.current();
      const change = recordOf(stored, this.state, this.features);
      if (!change) return;
      // A change cannot undo an unreadable record, nor reset a field that this copy does not know.
      const whole = damaged || Object.keys(stored).length > Object.keys(this.state).length;
      const record = whole ? { ...this.state, whole } : { ...change, ...repeated };
      this.pi.appendEntry(STATE_ENTRY, renamed(record, "hints", "notes"));
    });
  }

  /** Makes this process the owner. Of two that do so at once, the first in the file wins. */
  claim(owner: Owner): Owner | undefined {
    const known = this.state.owner;
    this.append(STATE_ENTRY, { v: FORMAT, owner });
    const owners = entriesIn(this.session.getSessionFile())
      .filter(isStateEntry)
      .flatMap(({ data }) => {
        const claimed = (data as StateRecord | null)?.owner;
        return claimed && this.features.format.isRecord(data) ? [claimed] : [];
      });
    const before = owners[owners.findLastIndex((other) => isDeepStrictEqual(other, owner)) - 1];
    const rival = before && !isDeepStrictEqual(before, known) && isOtherLivePi(before) ? before : undefined;
    if (rival) this.append(STATE_ENTRY, { owner: rival });
    this.state = { ...this.state, owner: rival ?? owner };
    return rival;
  }

  append(type: string, data: object): void {
    this.writing(() => this.pi.appendEntry(type, data));
  }

  persist(goal: string): void {
    const content = `/loop ${clip(goal, SHORT_GOAL)}`;
    const opener = { role: "user", content, timestamp: Date.now(), opener: true } as const;
    if (!this.current().onDisk) this.writing(() => writable(this.session).appendMessage(opener));
  }

  rounds(count: number, model?: Model): Round[] {
    const numbers = new Set<number>();
    const entries = this.latest((entry) => {
      const number = detailsOf(entry)?.round;
      return number === undefined || numbers.add(number).size <= count;
    });
    return readRounds(entries, model?.contextWindow, model?.maxTokens);
  }

  lastReply(): Ai.AssistantMessage | undefined {
    return messagesIn(this.session.getBranch()).findLast((message) => message.role === "assistant");
  }

  /** Runs a write. Pi would append to a deleted file without its beginning, so that is written again first. */
  private writing(write: () => void): void {
    try {
      const file = this.session.getSessionFile();
      if (file && this.log.onDisk && !fs.existsSync(file)) {
        const entries = [this.session.getHeader(), ...this.session.getEntries()];
        fs.writeFileSync(file, entries.map((entry) => `${JSON.stringify(entry)}\n`).join(""));
      }
      write();
      this.fault = undefined;
    } catch (error) {
      this.fault = Ai.formatThrownValue(error);
    }
    this.current();
  }

  /** The end of the current branch, as far back as `wanted` holds. */
  private latest(wanted: (entry: Pi.SessionEntry) => boolean): Pi.SessionEntry[] {
    const entries: Pi.SessionEntry[] = [];
    let entry = this.session.getLeafEntry();
    while (entry && wanted(entry)) {
      entries.push(entry);
      entry = entry.parentId ? this.session.getEntry(entry.parentId) : undefined;
    }
    return entries.toReversed();
  }
}

// ── Pi workarounds ──────────────────────────────────────────────────────────────────────────────
// docs/design.md lists each with the test that shows when it can go.

interface Host {
  pi: Pi.ExtensionAPI;
  ctx: Pi.ExtensionContext;
}

/** Extensions get a read-only view of the session, and no way to add a message or a handover while idle. */
function writable(session: Pi.ExtensionContext["sessionManager"]): Pi.SessionManager {
  return session as Pi.SessionManager;
}

/** Whether this process runs Pi's own script or binary. Under the SDK, its arguments and exit code are the host's. */
function isPiItself(): boolean {
  const isInPi = (path = ""): boolean => realPath(path).startsWith(realPath(Pi.getPackageDir()) + sep);
  return process.env.PI_CODING_AGENT === "true" && [process.argv[1], process.execPath].some(isInPi);
}

/** The SDK's `dispose()` sends no event. It only makes every later call throw. */
function isDisposed(ctx: Pi.ExtensionContext): boolean {
  return attempt(() => ctx.isIdle()) === undefined;
}

/** The terminal UI moves queued messages to the editor on an abort, where nobody would send them. */
function abortKeepingQueue({ pi, ctx }: Host): void {
  const draft = ctx.ui.getEditorText();
  ctx.abort();
  const text = ctx.ui.getEditorText();
  if (text === draft) return;
  ctx.ui.setEditorText(draft);
  const queued = draft.trim() ? text.slice(0, -draft.length) : text;
  pi.sendUserMessage(queued.trimEnd(), { deliverAs: "steer" });
}

const PING = "/loop --pi-loop-ping";

/**
 * A message to ourselves, whose arrival shows that Pi's input queue is empty. Pi queues all input while any
 * extension's `agent_settled` handler runs, and a run started from that queue would hold up a stop for ever.
 */
class Ping {
  answer?: () => void;

  send(pi: Pi.ExtensionAPI, signal: AbortSignal): Promise<void> {
    const answered = new Promise<void>((done) => (this.answer = done));
    pi.sendUserMessage(PING, { expandPromptTemplates: true });
    return Promise.race([answered, sleep(SECONDS.watchdog * 1000, undefined, { signal })]);
  }
}

/** Pi sets an exit code of its own after the handler returns; only an exit listener comes later. */
function exitWith(code: number): void {
  process.once("exit", () => {
    process.exitCode = code;
  });
}

/** An abort can strand the user's queued messages, and only a new run delivers them. */
const NUDGE = { customType: "pi-loop-nudge", content: RETIRED, display: false };

/** Two copies, such as an installed one and `pi -e .`, would both drive the one stored loop. */
function isSecondCopy(pi: Pi.ExtensionAPI): boolean {
  const call = { answered: false };
  pi.events.emit("pi-loop:hello", call);
  pi.events.on("pi-loop:hello", (other) => void Object.assign(other as object, { answered: true }));
  return call.answered;
}

/** Holds a warning for the next session. Pi clears the screen and reloads its extensions when it switches. */
const PROCESS = globalThis as { piLoopLeft?: { session: string; text: string } };

const OLDEST_PI = "1.9.1";

function openingWarnings({ pi, ctx }: Host): string[] {
  const left = PROCESS.piLoopLeft;
  PROCESS.piLoopLeft = undefined;
  const warnings = left && left.session !== ctx.sessionManager.getSessionId() ? [left.text] : [];
  if (Pi.VERSION.localeCompare(OLDEST_PI, "en", { numeric: true }) < 0) {
    warnings.push(`pi-loop needs Pi ${OLDEST_PI} or later; this is ${Pi.VERSION}.`);
  }
  const rivals = pi.getCommands().filter(({ name }) => name.startsWith("loop:"));
  if (rivals.length > 0) {
    const names = rivals.map(({ name, sourceInfo }) => `/${name} (${sourceInfo.path})`);
    warnings.push(`Another extension also claims /loop. Pi offers ${names.join(" and ")}.`);
  }
  return warnings;
}

const isVirtual = (model?: Model): boolean => model?.api === "pi-virtual";

// ── Display ─────────────────────────────────────────────────────────────────────────────────────

/** A part of a session's loop. Only the part itself changes its data, and it reaches the others through `loop`. */
class LoopPart {
  protected readonly loop: Loop;

  constructor(loop: Loop) {
    this.loop = loop;
  }
}

/** Shows notices and the status line, and remembers what the user has been told already. */
class Display extends LoopPart {
  private readonly episodes = new Map<string, unknown>();
  private shown?: string;

  say(text: string, level: "info" | "warning" | "error" = "info"): void {
    if (isDisposed(this.loop.ctx)) return;
    if (this.loop.ctx.hasUI) this.loop.ctx.ui.notify(text, level);
    else process.stderr.write(`${text}\n`);
  }

  warn(text: string): void {
    this.say(text, "warning");
  }

  /** Whether a topic has a value that it did not have last time. After an empty value, the same one is news again. */
  isNews(topic: string, value: unknown): boolean {
    const news = Boolean(value) && this.episodes.get(topic) !== value;
    this.episodes.set(topic, value);
    return news;
  }

  warnOnce(topic: string, text?: MaybeText): void {
    if (this.isNews(topic, text) && text) this.warn(text);
  }

  /** A last line, for a process that is about to go. The terminal UI would paint over an earlier one. */
  farewell(text: string): void {
    if (this.loop.ctx.mode !== "tui") return this.say(text);
    process.once("exit", () => process.stderr.write(`${text}\n`));
  }

  /** Keeps the status line up with the state. */
  refresh(): void {
    const { ctx, driver, features, events } = this.loop;
    if (!isDisposed(ctx)) {
      const { step } = driver;
      const wait = step?.do === "wait" ? countdown((step.until - Date.now()) / 1000) : undefined;
      const doing = driver.on && troubleOf(this.loop) ? WAITING : (wait ?? doingOf(step));
      const text = features.status(this.loop, doing);
      if (text !== this.shown) ctx.ui.setStatus("pi-loop", text);
      this.shown = text;
    }
    events.emit("shown");
  }
}

// ── The running round ───────────────────────────────────────────────────────────────────────────

/** Tracks what the session does not record of the running round. */
class RunTracker extends LoopPart {
  run: Run = { started: false };
  tools: Tools = { count: 0, failed: 0, ms: 0 };

  beginRound(retry: boolean): void {
    if (!retry) this.tools = { count: 0, failed: 0, ms: 0 };
  }

  beginRun(started: boolean): void {
    this.run = { started, working: started };
  }

  endRun(): void {
    this.run.started = this.run.working = false;
  }

  beginTurn(): void {
    Object.assign(this.run, {
      working: true,
      status: undefined,
      retryAt: 0,
      silent: false,
      refreshing: false,
    });
  }

  reachBoundary(): void {
    Object.assign(this.run, { reachedBoundary: true, working: false });
  }

  /** Aborts the run. Returns false if it had been aborted already. */
  cut(why: Cut): boolean {
    if (this.run.cut) return false;
    this.run.cut = why;
    if (why === "stopped") this.loop.ctx.abort();
    else abortKeepingQueue(this.loop);
    return true;
  }

  responded({ status, headers }: Pi.AfterProviderResponseEvent): void {
    if (this.run.refreshing) return;
    const now = Date.now();
    const wait = Number(headers["retry-after-ms"]) || readRetryAfter(headers["retry-after"], now) * 1000;
    this.run.status = status < 400 ? undefined : status;
    this.run.retryAt = status < 400 ? 0 : now + wait;
  }

  /** Codex's WebSocket transport has no headers, and drops the time of the reset from its message. */
  rawEvent(data: unknown): void {
    const resetsAt = Number((data as { error?: { resets_at?: unknown } } | null)?.error?.resets_at);
    if (resetsAt) this.run.retryAt = resetsAt * 1000;
  }

  /**
   * Returns "error" if the run should be cut to keep Pi from retrying: its retries ignore Retry-After and repeat some
   * overflows. A virtual model keeps them, as they are its chance to fail over.
   */
  replied(message: Ai.AssistantMessage): "error" | undefined {
    const { pi, ctx } = this.loop;
    this.run.silent = message.content.every((block) => block.type !== "toolCall");
    const retryable = Ai.isRetryableAssistantError(message) && !Ai.isContextOverflow(message);
    const retries = retryable && pi.getSettings().retry?.enabled !== false;
    return retries && !ctx.hasPendingMessages() && !isVirtual(ctx.model) ? "error" : undefined;
  }

  toolEvent(event: Pi.ToolExecutionStartEvent | Pi.ToolExecutionEndEvent): void {
    if (event.parentToolCallId || this.loop.driver.mode.is !== "round") return;
    if (event.type === "tool_execution_start") this.tools.count++;
    else {
      this.tools.failed += event.isError ? 1 : 0;
      this.tools.ms += event.durationMs ?? 0;
    }
    this.loop.display.refresh();
  }
}

// ── Steps ───────────────────────────────────────────────────────────────────────────────────────

type Outgoing = typeof NUDGE & { details?: Details };

/** Stores the state of the coming round and returns its instruction, unless it cannot be stored. */
function openRound({ ctx, store, tracker, features }: Loop): Outgoing | undefined {
  tracker.beginRound(store.state.open);
  store.update((state) => features.opened(state));
  store.save();
  if (store.fault) return undefined;
  const { state } = store;
  const details: Details = { round: state.iteration };
  if (state.goal.length > SHORT_GOAL) details.long = true;
  const content = instruction(state, features, ctx.model?.contextWindow);
  return { customType: INSTRUCTION, content, display: true, details };
}

/** Puts the outcome of the run that has ended, and any error of the provider's, into the state. */
function settle({ ctx, store, tracker, features }: Loop): void {
  const log = { ...store.current(), state: store.state };
  const nearlyFull = (): boolean =>
    isNearlyFull(ctx.getContextUsage()?.tokens ?? 0, ctx.model?.contextWindow ?? 0);
  const rounds = (count: number): Round[] => store.rounds(count, ctx.model);
  store.update(() => afterRun({ ...tracker.run, log, rounds, nearlyFull, now: Date.now() }, features));
}

/** Has Pi compact the context, and gives its complaint if it has not. */
async function compactByPi({ ctx }: Host, signal: AbortSignal): Promise<string | undefined> {
  const abort = (): void => ctx.abort();
  signal.addEventListener("abort", abort);
  const complaint = await new Promise<string | undefined>((done) => {
    ctx.compact({ onComplete: () => done(undefined), onError: (error) => done(error.message) });
  });
  signal.removeEventListener("abort", abort);
  return complaint === "Already compacted" ? undefined : complaint;
}

async function compact(loop: Loop, signal: AbortSignal): Promise<Update> {
  const complaint = await compactByPi(loop, signal);
  return (state) => afterCompaction(state, complaint, Date.now());
}

/** Replaces the context with the goal and `more`, and calls no model for that. */
function writeHandover({ ctx, store }: Loop, more?: string): void {
  const summary = joinTruthy("\n\n", GOAL_HEADING + store.state.goal, more);
  const tokens = ctx.getContextUsage()?.tokens ?? 0;
  writable(ctx.sessionManager).appendCompaction(summary, null, tokens, HANDOVER, true);
}

function handOverGoal(loop: Loop): void {
  writeHandover(loop);
  loop.store.update(afterHandover);
}

/** Stores an ending and tells the user. */
function conclude(loop: Loop, ending: Ending): void {
  const { ctx, store, features } = loop;
  const { state } = store;
  store.update(() => ended(state, ending, features));
  store.save();
  const detail = joinTruthy(
    "\n",
    ending === "overflow" && overflowAdvice(state, ctx.model),
    features.endings[ending]?.leaves !== "on" &&
      store.fault &&
      `The stop could not be saved (${store.fault}), so the loop may come back when this session is reopened.`,
  );
  features.report(loop, { ending, state, detail });
}

function sayInterrupted({ ctx, store, display }: Loop, quits: boolean): void {
  const session = ctx.sessionManager.getSessionId();
  const interrupted = `The loop is interrupted at round ${store.state.iteration}`;
  const back = ctx.hasUI ? "pi --continue will resume it." : RESUME;
  const how = quits ? back : `To resume it, go back with /resume, or run: pi --session ${session}`;
  const text = ctx.sessionManager.getSessionFile()
    ? `${interrupted}, and still on. ${how}`
    : `${interrupted}. Its session was not saved, so it cannot be resumed.`;
  if (quits) display.farewell(text);
  else PROCESS.piLoopLeft = { session, text };
}

function troubleOf({ ctx, store }: Loop): string | undefined {
  if (!fs.existsSync(ctx.cwd)) return `the working directory ${ctx.cwd} is gone`;
  return store.fault && `the session cannot be saved (${store.fault})`;
}

// ── Driver ──────────────────────────────────────────────────────────────────────────────────────

const SECONDS = { heartbeat: 0.25, watchdog: 15, restore: 1.5, quietKeyboard: 3 };
/** Seconds before a round is taken up again after Esc, or after a run that Pi gave up. */
const RESTART = { first: 1, most: 30 };

/** Between rounds Pi may be busy with the user. With `forQuiet`, every key that is pressed delays `notBefore`. */
type Mode = { is: "between"; notBefore?: number; forQuiet?: boolean } | { is: "off" | "round" | "closed" };

/** The steps that need no waiting, and can be taken from any of Pi's hooks. */
const INSTANT: Step["do"][] = ["cut", "update", "judge"];

const doingOf = (step?: Step): string | undefined => (step?.do === "task" ? step.doing : undefined);

const isUrgent = (step: Step): boolean => step.do === "task" && Boolean(step.urgent);

/** Asks `next` what to do, and does it. Steps that wait run in the job: one task at a time, which can be aborted. */
class Driver extends LoopPart {
  mode: Mode = { is: "off" }; // Only `enter` sets it.
  step?: Step; // The step that the job is at. `work` sets it, and `enter` clears it.
  private job?: AbortController; // `wake` sets it, and `enter` aborts and clears it.
  private timers?: { heartbeat: NodeJS.Timeout; watchdog: NodeJS.Timeout }; // `enter` keeps them while the loop is on.
  private since = 0; // `takeOver` sets it, and nothing clears it.
  private epoch = 0; // `nextEpoch` raises it at each turn, wait and change of mode.
  private restarts = 0; // `runEnded` counts each abnormal end, and `runStarted` clears the count.
  private lastKeyAt = 0; // `keyPressed` sets it, and nothing clears it.

  get on(): boolean {
    return this.mode.is === "round" || this.mode.is === "between";
  }

  /** Makes this process the one that drives the stored loop. The caller has to call `change` next. */
  takeOver(notBefore?: number): void {
    const { ctx, store } = this.loop;
    const rival = store.claim(thisPi(ctx));
    if (rival) throw runsElsewhere(rival);
    if (store.state.open && !store.state.outcome) settle(this.loop);
    this.since = Date.now();
    this.enter({ is: "between", notBefore }, { redraw: false });
  }

  /** Applies what the user has asked for. `anew` aborts the job, whose result would be out of date. */
  async change(update: Update, anew: boolean): Promise<void> {
    const { store, display } = this.loop;
    store.update(update);
    store.save();
    if (this.mode.is === "between" && anew) this.enter(this.mode);
    this.advance();
    display.refresh();
    await this.wake();
  }

  /** Takes the steps that need no waiting, and returns the first that does. */
  advance(asking = false): Step {
    const { store, display, features } = this.loop;
    while (this.on) {
      const facts = this.facts(asking);
      const step = next(store.state, facts, features);
      if (INSTANT.includes(step.do) || step.do === "stop") void this.perform(step);
      if (INSTANT.includes(step.do)) continue;
      if (this.on) display.warnOnce("trouble", facts.trouble && `${HELD_UP} ${facts.trouble}`);
      // A slow step that is no longer the next one is not waited for.
      if (doingOf(this.step) && doingOf(this.step) !== doingOf(step)) {
        this.enter({ is: "between" });
        void this.wake();
      }
      return step;
    }
    return { do: "work" };
  }

  /** Aborts the running round or answer. */
  cut(why?: Cut): void {
    if (!why || !this.on) return;
    const first = this.loop.tracker.cut(why);
    if (this.mode.is !== "round" || why === "error" || (!first && why !== "stopped")) return;
    settle(this.loop);
    this.enter({ is: "between" });
    this.loop.store.save();
  }

  // Pi's events

  runStarted(): void {
    if (this.mode.is === "between") this.enter({ is: "between" });
    this.loop.tracker.beginRun(true);
    this.restarts = 0;
  }

  /** A round that has fallen silent is settled before the user's next turn can touch the files. */
  async turnStarted(): Promise<void> {
    const { tracker, store, ctx } = this.loop;
    if (this.mode.is === "round" && tracker.run.silent && store.rounds(1, ctx.model)[0]?.finished) {
      settle(this.loop);
      this.enter({ is: "between" });
    }
    tracker.beginTurn();
    this.nextEpoch();
    await this.catchUp(true);
  }

  /** Continues Pi's run with the next round if it can. It never waits, since Esc and quitting would wait too. */
  atBoundary(event: Pi.AgentBeforeSettleEvent): Pi.BoundaryResult | undefined {
    if (event.outcome === "aborted") return undefined;
    this.loop.tracker.reachBoundary();
    if (!this.on || this.loop.ctx.hasPendingMessages()) return undefined;
    settle(this.loop);
    // A redraw here would lengthen every gap between two rounds.
    this.enter({ is: "between" }, { redraw: false });
    let step = this.advance();
    for (; step.do === "handOver"; step = this.advance()) void this.perform(step);
    if (step.do !== "send") return undefined;
    const entries = [...event.entries];
    void this.perform(step, (message) => void entries.push({ type: "custom_message", ...message }));
    return this.mode.is === "round" ? { entries, continue: true } : undefined;
  }

  /** `aborted` is undefined for a run that Pi gave up before it began. */
  async runEnded(aborted?: boolean): Promise<void> {
    const { tracker, display, ctx } = this.loop;
    if (aborted === false && tracker.run.started) tracker.reachBoundary();
    const byUser = aborted && !tracker.run.cut;
    const abnormal = byUser || (!aborted && !tracker.run.reachedBoundary);
    tracker.endRun();
    if (!this.on) return;
    settle(this.loop);
    const notBefore = Date.now() + doubled(RESTART, this.restarts + 1) * 1000;
    this.enter(abnormal ? { is: "between", notBefore, forQuiet: true } : { is: "between" });
    if (abnormal) this.restarts++;
    this.advance();
    if (byUser && this.on && ctx.hasUI) display.say(ESC_HINT);
    // Waiting here holds back the user's commands, which matters little once the loop is to end.
    if (this.loop.store.state.phase === "stopping") await this.catchUp();
    this.record();
    await this.wake();
  }

  userSpoke(): void {
    if (!this.on) return;
    this.loop.store.update((state) => woken(state, Date.now()));
    if (this.mode.is === "between") this.enter({ is: "between" });
  }

  keyPressed(data: string): undefined {
    if (Tui.isKeyRelease(data)) return;
    this.lastKeyAt = Date.now();
    if (this.job && Tui.matchesKey(data, "escape")) this.loop.display.say(ESC_HINT);
  }

  async shutdown(reason: Pi.SessionShutdownEvent["reason"]): Promise<void> {
    const { store } = this.loop;
    if (this.mode.is === "between") this.enter({ is: "between" });
    // While there is a job, even one that does nothing, `wake` starts no other.
    this.job = new AbortController();
    await this.catchUp();
    // This Pi may live on in another session, and must not hold on to this one.
    if (this.on) store.update((state) => ({ ...state, owner: { ...state.owner, pid: 0 } }));
    if (this.on || store.fault) store.save();
    if (this.on && store.state.phase === "running" && reason !== "reload")
      sayInterrupted(this.loop, reason === "quit");
    this.enter({ is: "closed" });
  }

  /** Does the tasks that cannot wait for the job. */
  async catchUp(asking = false): Promise<void> {
    for (let step = this.advance(asking); isUrgent(step); step = this.advance()) {
      await this.perform(step);
    }
  }

  record(): void {
    if (this.on) this.loop.store.save();
  }

  // The job and the timers

  /** Starts the job if the loop is between rounds and Pi is idle. Nothing else starts one. */
  private async wake(): Promise<void> {
    await this.guarded(async () => {
      if (this.mode.is !== "between" || this.job || !this.loop.ctx.isIdle()) return;
      const job = (this.job = new AbortController());
      void this.guarded(() => this.work(job.signal), job.signal).then(() => {
        if (this.job === job) this.enter(this.mode);
      });
    });
  }

  /** The job: it asks `next`, performs the step and records the result, until a run starts or the loop stops. */
  private async work(signal: AbortSignal): Promise<void> {
    const { pi, ctx, store, display, ping } = this.loop;
    await ping.send(pi, signal);
    for (let result: Update | void = undefined; ;) {
      // A tick later, Pi is out of its own handlers and any message that it held back has started.
      await nextTick();
      if (signal.aborted || !ctx.isIdle()) return;
      if (result) store.update(result);
      this.step = undefined;
      const step = this.advance();
      if (signal.aborted) return;
      this.step = step;
      // The step "send" saves the state and redraws by itself.
      if (step.do !== "send") {
        this.record();
        display.refresh();
      }
      result = await this.perform(step);
    }
  }

  /**
   * The one place where steps are performed. A slow one gives its result, which counts only if the job
   * is still wanted by then. `send` hands Pi a message.
   */
  private perform(
    step: Step,
    send = (message: Outgoing) => this.startRun(message),
  ): Promise<Update | void> | void {
    const { store, features, events } = this.loop;
    const { signal } = this.job ?? new AbortController();
    switch (step.do) {
      case "work":
        return undefined;
      case "cut":
        return this.cut("stopped");
      case "update":
        return store.update(step.update);
      case "judge":
        store.update((state) => features.judged(state, Date.now()));
        return void events.emit("judged");
      case "handOver":
        return step.run(this.loop);
      case "stop":
        conclude(this.loop, step.ending);
        return this.enter({ is: "off" });
      case "deliver":
        this.enter({ is: "between" });
        return send(NUDGE);
      case "send": {
        const message = openRound(this.loop);
        if (message) this.enter({ is: "round" });
        return message && send(message);
      }
      case "task":
        return step.run(this.loop, signal);
      case "wait":
        this.nextEpoch();
        // Sleeping a second at a time follows the wall clock, which goes on while a laptop is suspended.
        return sleep(Math.max(0, Math.min(step.until - Date.now(), 1000)), undefined, { signal });
    }
  }

  private facts(asking: boolean): Facts {
    const { ctx, tracker, features } = this.loop;
    const { mode } = this;
    const { notBefore = 0, forQuiet = false } = mode.is === "between" ? mode : {};
    return {
      now: Date.now(),
      running: mode.is === "round",
      answering: mode.is === "between" && tracker.run.working && !tracker.run.cut,
      asking,
      queued: ctx.hasPendingMessages(),
      since: this.since,
      epoch: this.epoch,
      notBefore: Math.max(notBefore, forQuiet ? this.lastKeyAt + SECONDS.quietKeyboard * 1000 : 0),
      trouble: troubleOf(this.loop),
      ...features.facts?.(this.loop),
    };
  }

  /** Changes the mode, and aborts the job. The timers exist exactly while the loop is on. */
  private enter(mode: Mode, { redraw = true } = {}): void {
    this.job?.abort();
    this.job = this.step = undefined;
    this.nextEpoch();
    this.mode = mode;
    if (this.on) {
      this.timers ??= {
        heartbeat: setInterval(() => void this.guarded(() => this.heartbeat()), SECONDS.heartbeat * 1000),
        watchdog: setInterval(() => void this.wake(), SECONDS.watchdog * 1000),
      };
      this.timers.watchdog.refresh();
    } else if (this.timers) {
      for (const timer of Object.values(this.timers)) clearInterval(timer);
      this.timers = undefined;
    }
    if (redraw) this.loop.display.refresh();
  }

  private nextEpoch(): void {
    this.epoch = Math.max(Date.now(), this.epoch + 1);
  }

  private startRun(message: Outgoing): void {
    this.loop.tracker.beginRun(false);
    this.loop.pi.sendMessage(message, { triggerTurn: true });
  }

  private async heartbeat(): Promise<void> {
    const { ctx, tracker, display, events } = this.loop;
    // A run that fails while Pi prepares it ends with no event at all.
    if (this.mode.is !== "between" && ctx.isIdle() && !tracker.run.started) return this.runEnded();
    events.emit("heartbeat");
    const step = this.advance();
    this.record();
    display.refresh();
    // Pi may still have been ending a compaction when the job was dropped for this.
    if (isUrgent(step)) await this.wake();
  }

  /** An exception in a timer would end Pi. The watchdog tries again instead. */
  private async guarded(work: () => Promise<void>, signal?: AbortSignal): Promise<void> {
    try {
      await work();
    } catch (error) {
      if (isDisposed(this.loop.ctx)) this.enter({ is: "closed" });
      if (this.mode.is !== "closed" && !signal?.aborted) {
        this.loop.display.say(`pi-loop: ${Ai.formatThrownValue(error)}`, "error");
      }
    }
  }
}

// ── Commands ────────────────────────────────────────────────────────────────────────────────────

class Refusal extends Error {}

/** The other process that runs this session's loop. */
function runningElsewhere({ ctx, store }: Loop): Owner | undefined {
  const { phase, owner } = store.state;
  const isOurs = phase !== "off" && owner.session === ctx.sessionManager.getSessionId();
  return isOurs && isOtherLivePi(owner) ? owner : undefined;
}

function runsElsewhere({ pid }: Owner): Refusal {
  return new Refusal(`The loop is off here: another Pi is running it on this session (process ${pid}).`);
}

/** Decides what becomes of a stored loop as its session opens. When in doubt it stays off. */
async function restore(loop: Loop, reason: Pi.SessionStartEvent["reason"]): Promise<void> {
  const { ctx, store, display, driver, features } = loop;
  // Another Pi may have stored a stop since this one read the session.
  if (store.state.phase === "running" && reason === "startup") store.reread();
  const { phase, wish, owner, goal } = store.state;
  const elsewhere = runningElsewhere(loop);
  // Without a UI, the command's own refusal says so.
  if (elsewhere) return ctx.hasUI ? display.say(runsElsewhere(elsewhere).message) : undefined;
  if (phase === "off" && !store.log.damaged) return display.refresh();
  if (store.whyItStaysOff) return display.warn(store.whyItStaysOff);
  const forked = reason === "fork" || !["", ctx.sessionManager.getSessionId()].includes(owner.session);
  if (forked || !goal) {
    const ending = forked ? "forked" : "goalless";
    store.update((state) => ended(state, ending, features));
    store.save();
    return display.say(`The loop is off: ${PLAIN_ENDINGS[ending].says}.`);
  }
  const stops = phase === "stopping" && wish !== "pause";
  // Without a UI, Pi may have been started for another prompt. There, only /loop resumes.
  if (!ctx.hasUI && !stops) return;
  driver.takeOver(loop.openedAt + SECONDS.restore * 1000);
  if (phase === "running") display.say(features.banner(loop, { resumed: true }));
  const startedAt = store.state.startedAt || Date.now();
  await driver.change((state) => ({ ...state, wish: stops ? "now" : wish, startedAt }), false);
  if (stops) await driver.catchUp();
}

/** The state that a `/loop` builds on. If the stored one cannot be trusted, a goal is needed and nothing is kept. */
function stateToBuildOn({ store, features }: Loop, goal?: string): State {
  if (goal && goal.length > LONGEST_GOAL)
    throw new Refusal("The goal is over 100,000 characters. Put it in a file, and name that.");
  if (!store.whyItStaysOff) return store.state;
  if (!goal) throw new Refusal(store.whyItStaysOff);
  return { ...features.format.initial, iteration: store.state.iteration, owner: store.state.owner };
}

/** Turns the loop on, or changes it while it is. `update` makes the new state, with the goal if one is `typed`. */
async function turnOn(loop: Loop, typed: string | undefined, update: Update): Promise<void> {
  const { store, display, driver, features } = loop;
  const [before, wasOn] = [stateToBuildOn(loop, typed), driver.on];
  store.update(() => before);
  if (!wasOn) driver.takeOver();
  store.update(update);
  const { goal, startedAt } = store.state;
  const anew = startedAt !== before.startedAt;
  // A loop that was on when its Pi went is only taken up again, as it would be by itself.
  if (wasOn || before.phase === "off") store.update((state) => woken(state, Date.now()));
  // A goal that is typed again is stored again: "the plan above" may now mean another plan.
  store.save(anew && (typed || goal === DEFAULT_GOAL) ? { goal } : {});
  store.persist(goal);
  const replaced = anew || goal === before.goal ? undefined : before.goal;
  display.say(features.banner(loop, { resumed: !anew && !wasOn, replaced }));
  await driver.change((same) => same, true);
}

/** Ends a loop that is on, here or only in the session. It may have a round to finish first. */
async function turnOff({ store, display, driver, tracker }: Loop, wish: State["wish"]): Promise<void> {
  const stopping: Update = (state) => ({
    ...state,
    phase: "stopping",
    wish: state.wish === "now" ? "now" : wish,
  });
  if (!driver.on && store.whyItStaysOff) {
    store.update(stopping);
    store.save();
    return display.say(
      "The stop is stored. The copy of pi-loop that knows this loop's options will complete it.",
    );
  }
  if (!driver.on) driver.takeOver();
  // With no round to finish, a stop is at once, and so ends an answer too.
  else if (wish !== "pause" && driver.mode.is === "between" && tracker.run.working) driver.cut("stopped");
  await driver.change(stopping, false);
}

const isOff = ({ store, driver }: Loop): boolean =>
  !driver.on && (store.log.damaged || store.state.phase === "off");

// What is typed

/** Pi takes a command only in lower case, at the very start, and before a space but not a newline. */
const COMMAND = /^\s*\/loop(?:-([^\s/]+))?(?!\S)/i;
const COMMANDS = {
  loop: "Work on a goal, round after round, until stopped",
  "loop-off": "Stop the loop after this round",
  "loop-off-now": "Stop the loop at once",
};

type Verb = "status" | "help" | "off" | "off-now" | "pause" | "resume" | "prepare";

const STOP_WORDS = "stop|end|off-now|clear|cancel|exit|quit|abort|halt|kill|terminate|break|disable|reset";
const FILLER = "(?:[ ,]+(?:right|now|it|this|that|the|loop|looping|please|all|everything|immediately))*";
/** "Finish it" is a goal, so "finish" is a verb only when it stands alone. */
const VERBS: [Verb, string][] = [
  ["status", "(?:status|stats)(?: all)?"],
  ["help", "help(?: all)?"],
  ["off-now", `(?:${STOP_WORDS}|off now|shut ?down)${FILLER}`],
  ["off", `finish|soft-stop|(?:turn (?:it |the loop )?)?off${FILLER}`],
  ["pause", `pause${FILLER}`],
  ["resume", "resume|run|start|continue|unpause|(?:resume|continue) (?:now|the loop)"],
  ["prepare", "prepare"],
];
const LONGEST_VERB = 72;

function bareWords(text: string): string {
  if (text.length > LONGEST_VERB) return "";
  return text.replace(/^please\s|[\s.!?…,;:。！]+$/gi, "").replace(/\s+/g, " ");
}

/** A verb counts only as the whole argument. */
function readVerb(text: string): Verb | undefined {
  const words = bareWords(text);
  return VERBS.find(([, pattern]) => new RegExp(`^(?:${pattern})$`, "i").test(words))?.[0];
}

/** Two hyphens, or the dash that a phone or a word processor makes of them. */
const DASHES = String.raw`(?:--|[—–−]-?|-[—–])`;
const OPTION = new RegExp(String.raw`(?<!\S)(?:${DASHES}[a-z]|-(?:max|h\b))[\w-]*`, "i");

/** The goal in what follows `/loop`. An option or a verb that only the package knows is refused. */
function plainGoal({ pi }: Host, args: string): string {
  if (/^--\s/.test(args)) return args.slice(2).trim();
  const option = OPTION.exec(args.replace(/```[^]*?```|`[^`]*`/g, "``"))?.[0];
  const template = pi.getCommands().find(({ name }) => `${args} `.startsWith(`/${name} `));
  const needed = option ?? (readVerb(args) && `/loop ${args}`) ?? (template && `/${template.name} as a goal`);
  if (!needed) return args;
  throw new Refusal(
    `${clip(needed, 40)} needs ${IN_THE_PACKAGE}\nHere, /loop-off and /loop-off-now stop the loop, and /loop -- <goal> takes any text as the goal.`,
  );
}

async function obeyPlain(loop: Loop, name: string, args: string): Promise<void> {
  const { ctx, store, display, driver, features } = loop;
  if (!ctx.hasUI) throw new Refusal(`Print mode needs ${IN_THE_PACKAGE}`);
  if (!driver.on) store.reread();
  const elsewhere = runningElsewhere(loop);
  if (elsewhere) throw runsElsewhere(elsewhere);
  if (name === "off" || name === "off-now") {
    const wish = name === "off-now" || /^now\b/i.test(args) ? "now" : "";
    if (isOff(loop)) return display.say(OFF_HERE);
    await turnOff(loop, wish);
    return driver.on ? display.say("The loop stops after this round. /loop keeps it going.") : undefined;
  }
  if (name)
    throw new Refusal(
      `There is no /loop-${clip(name, 40)} here. /loop-off stops the loop. Other commands need ${IN_THE_PACKAGE}`,
    );
  const typed = plainGoal(loop, args) || undefined;
  if (!ctx.model) throw new Refusal(NO_MODEL);
  await turnOn(loop, typed, (state) => ({
    ...(state.phase === "off" ? begunAnew(state, features.format, Date.now()) : state),
    ...features.format.resetsAt("command"),
    phase: "running",
    goal: typed ?? (state.goal || DEFAULT_GOAL),
  }));
}

const OFF_HERE =
  "The loop is already off in this session. One that runs in another Pi has to be stopped there.";
const NO_MODEL = "No model is selected. Use /login or /model.";

/** Pi expands a prompt template, such as /loop-review, only after it has offered the input. */
function isTemplate({ pi }: Host, typed: string): boolean {
  return pi.getCommands().some(({ name, source }) => source !== "extension" && `/${name}` === typed.trim());
}

async function takePlain(loop: Loop, text: string): Promise<boolean> {
  const [typed, name = ""] = COMMAND.exec(text) ?? [];
  if (!typed || isTemplate(loop, typed)) return false;
  await obeyPlain(loop, name.toLowerCase(), text.slice(typed.length).trim()).catch((error: unknown) => {
    loop.display.say(Ai.formatThrownValue(error), "error");
    if (!loop.ctx.hasUI && isPiItself()) exitWith(2);
  });
  return true;
}

/** Git Bash takes an argument such as /loop-off for a path, and puts its own folder in front. */
const CONVERTED_COMMAND = /^[a-z]:\/(?:[^\n/]+\/)+?loop(?:-[\w-]+)?(?!\S)/i;

/** Refuses the text if it is such a converted argument. Print mode exits, or further words would go to the model. */
function refusesConverted({ ctx, display }: Loop, text: string): boolean {
  const argument = process.argv.find((each) => CONVERTED_COMMAND.test(each) && text.endsWith(each));
  const path = CONVERTED_COMMAND.exec(argument ?? "")?.[0];
  if (!path || fs.existsSync(path)) return false;
  display.warn(`Git Bash has turned the command into ${path}. Put MSYS_NO_PATHCONV=1 in front of pi.`);
  return ctx.hasUI || !isPiItself() || process.exit(2);
}

// ── Wiring ──────────────────────────────────────────────────────────────────────────────────────

/** The loop of one session, from `session_start` to `session_shutdown`. */
class Loop {
  readonly pi: Pi.ExtensionAPI;
  readonly ctx: Pi.ExtensionContext;
  readonly features: Features;
  /** Reading a long session counts towards the wait before its loop resumes. */
  readonly openedAt = Date.now();
  readonly store: Store;
  readonly display: Display = new Display(this);
  readonly tracker: RunTracker = new RunTracker(this);
  readonly driver: Driver = new Driver(this);
  readonly events = new EventEmitter<LoopEvents>();
  readonly ping = new Ping();

  constructor(pi: Pi.ExtensionAPI, ctx: Pi.ExtensionContext, features: Features) {
    this.pi = pi;
    this.ctx = ctx;
    this.features = features;
    this.store = new Store(this);
  }

  async take(text: string): Promise<boolean> {
    if (text !== PING) return refusesConverted(this, text) || this.features.take(this, text);
    this.ping.answer?.();
    return true;
  }
}

function onMessage(
  { ctx, driver, tracker, store }: Loop,
  message: Message,
): Pi.MessageEndEventResult | undefined {
  if (message.role !== "assistant") return undefined;
  // The abort of a tool can surface as an error.
  const aborted = message.stopReason === "error" && ctx.signal?.aborted;
  if (aborted) return { message: { ...message, stopReason: "aborted" } };
  if (!driver.on) return undefined;
  const good = message.stopReason === "stop" || message.stopReason === "toolUse";
  if (good && store.state.failure) store.update((state) => ({ ...state, failure: null }));
  driver.cut(tracker.replied(message));
  return undefined;
}

function beforeCompaction(
  { driver, store, tracker, ctx, features }: Loop,
  { reason, preparation }: Pi.SessionBeforeCompactEvent,
): Pi.SessionBeforeCompactResult {
  if (reason !== "manual") {
    // A summary is a request too, and Pi starts its own even in a run that has been aborted.
    driver.advance(true);
    if (ctx.signal?.aborted || (tracker.run.started && tracker.run.cut)) return { cancel: true };
    const last = driver.on && reason === "overflow" ? store.lastReply() : undefined;
    const noOverflow =
      (last?.stopReason === "error" && errorKind(last, tracker.run.status) !== "overflow") ||
      (last?.stopReason === "length" && !ranOutOfRoom(last, ctx.model?.contextWindow, ctx.model?.maxTokens));
    if (noOverflow) return { cancel: true };
  }
  // The summary would otherwise carry the loop's rules past a stop.
  for (const part of ["messagesToSummarize", "turnPrefixMessages"] as const)
    preparation[part] = shapeContext(preparation[part], store.log, false, features.shape);
  return {};
}

/** Rewrites each request, and marks a reply of Claude's with the view of the history that it answers. */
function hookContext({ pi, store, driver, features }: Loop): void {
  let request: { shaped: Message[]; messages: Message[] } | undefined;
  pi.on("context_with_system", ({ messages }) => {
    request = { messages, shaped: shapeContext(messages, store.log, driver.on, features.shape) };
    return { messages: request.shaped };
  });
  pi.on("message_end", ({ message }) => {
    if (message.role !== "assistant" || !request) return undefined;
    const { shaped, messages } = request;
    request = undefined;
    if (!isSigned(message)) return undefined;
    const stored = new Set(messages);
    const loopView = shaped.reduce((sum, sent) => sum + rewriting(sent, stored), 0);
    return loopView ? { message: { ...message, loopView } } : undefined;
  });
}

/** Keeps Pi's warming of the prompt cache alive where it helps, and ends it for requests that nothing will continue. */
function hookCache({ pi, store, driver, tracker, features }: Loop): void {
  // A handler for the boundary makes Pi rebuild its messages, which ends the warming. So there is one only when needed.
  let unsubscribe: (() => void) | undefined;
  pi.on("agent_end", () => {
    unsubscribe?.();
    const mayGoOn = driver.on && !features.pausesBetweenRounds?.(store.state);
    unsubscribe = mayGoOn ? pi.on("agent_before_settle", (event) => driver.atBoundary(event)) : undefined;
  });
  let wasLoopsRequest = false;
  pi.on("turn_start", () => void (wasLoopsRequest = driver.on));
  pi.on("cache_warming_decision", () => {
    tracker.run.refreshing = true;
    return wasLoopsRequest && (!driver.on || store.state.failure) ? { action: "stop" } : undefined;
  });
}

function hookRuns(loop: Loop): void {
  const { pi, ctx, driver, tracker } = loop;
  pi.on("agent_start", () => driver.runStarted());
  pi.on("turn_start", () => driver.turnStarted());

  pi.on("after_provider_response", (event) => tracker.responded(event));
  pi.on("provider_stream_event", ({ data }) => tracker.rawEvent(data));
  pi.on("message_end", ({ message }) => onMessage(loop, message));
  pi.on("tool_execution_start", (event) => tracker.toolEvent(event));
  pi.on("tool_execution_end", (event) => tracker.toolEvent(event));
  pi.on("session_before_compact", (event) => beforeCompaction(loop, event));
  pi.on("agent_settled", ({ aborted }) => driver.runEnded(aborted));
  pi.on("session_shutdown", ({ reason }) => driver.shutdown(reason));
  pi.on("input", async ({ text, source }) => {
    if (source === "extension" && text !== PING) return undefined;
    return (await loop.take(text)) ? { action: "handled" } : driver.userSpoke();
  });
  ctx.ui.onTerminalInput((data) => driver.keyPressed(data));
}

/** An instruction is one line of the transcript, until it is expanded. */
function drawInstructions(pi: Pi.ExtensionAPI, log: () => Log): void {
  pi.registerMessageRenderer<Details>(
    INSTRUCTION,
    ({ content, details, timestamp }, { expanded, outputPad }, theme) => {
      const text = details?.long ? spelledOut(content, goalAt(log(), timestamp)) : Ai.contentText(content);
      if (expanded) return new Tui.Text(theme.fg("dim", stripVTControlCharacters(text)), outputPad, 0);
      const [, round, goal = ""] = /^Loop round (\d+)\. Goal:\n(.*)/.exec(text) ?? [];
      const line = theme.fg("accent", `∞ loop #${round}`) + theme.fg("dim", ` · ${oneLine(goal)}`);
      return new Tui.TruncatedText(line, outputPad, 0);
    },
  );
}

/** Returns the session's loop. Under the SDK, `session_start` may never come, so a command opens it too. */
type Opener = (ctx: Pi.ExtensionContext, reason?: Pi.SessionStartEvent["reason"]) => Promise<Loop>;

/** Pi loads its extensions anew for each session, so this makes one loop. A second copy makes none. */
function start(pi: Pi.ExtensionAPI, features: Features): Opener | undefined {
  if (isSecondCopy(pi)) {
    pi.on("session_start", (_event, ctx) => {
      const first = pi.getCommands().find(({ name }) => name === "loop-off-now")?.sourceInfo.path;
      const text = `pi-loop is loaded twice, and only ${first} runs. To use the copy in ${import.meta.dirname}, delete or uninstall the other.`;
      if (ctx.hasUI) ctx.ui.notify(text, "warning");
      else process.stderr.write(`${text}\n`);
    });
    return undefined;
  }
  let loop: Loop | undefined;
  const open: Opener = async (ctx, reason = "new") => {
    if (loop) return loop;
    const made = (loop = new Loop(pi, ctx, features));
    hookRuns(made);
    hookContext(made);
    hookCache(made);
    features.hooks?.(made);
    for (const warning of openingWarnings(made)) made.display.warn(warning);
    await restore(made, reason).catch((error: unknown) =>
      made.display.say(Ai.formatThrownValue(error), "error"),
    );
    return made;
  };
  pi.on("session_start", async ({ reason }, ctx) => {
    await open(ctx, reason);
  });
  drawInstructions(pi, () => loop?.store.log ?? emptyLog(features));
  return open;
}

function hookLoneAddress({ ctx, store, driver, events }: Loop): void {
  let address: Address | undefined;
  events.on("shown", () => {
    if (driver.on === Boolean(address?.owner.pid)) return;
    const { owner, phase } = store.state;
    const stands = phase === "off" ? "off" : "on";
    address = { ...(address ?? addressOf(ctx, owner)), owner, stands, lone: true };
    writeAddress(address);
  });
}

function plainFeatures(): Features {
  const format = formatOf(FIELDS);
  const endings: Features["endings"] = PLAIN_ENDINGS;
  return {
    format,
    endings,
    wakeTime: endOfWait,
    opened: (state) => opened(state, format),
    judged(before, now) {
      const state = afterRound(before, format, now);
      return { ...state, hints: before.outcome ? hintsAfter(before.outcome, state, PLAIN_HINTS) : [] };
    },
    hints: PLAIN_HINTS,
    status: ({ driver, store, tracker }, doing) =>
      driver.on ? statusLine(store.state, tracker.tools, doing) : undefined,
    banner: ({ store }, how) =>
      `${banner(store.state, how)}\nIt has no limit. --max and --max-cost need the pi-loop package.`,
    report({ display }, { ending, detail }) {
      const text = joinTruthy("\n", `The loop is off: ${endings[ending]?.says}.`, detail);
      display.say(text, detail ? "warning" : "info");
    },
    take: takePlain,
    hooks: hookLoneAddress,
  };
}

export default function piLoop(pi: Pi.ExtensionAPI): void {
  const open = start(pi, plainFeatures());
  if (!open) return;
  for (const [name, description] of Object.entries(COMMANDS)) {
    pi.registerCommand(name, {
      description,
      async handler(args, ctx) {
        const loop = await open(ctx);
        await loop.take(joinTruthy(" ", `/${name}`, args));
      },
    });
  }
}

// ── What the package builds on, in the order of this file ───────────────────────────────────────

export { attempt, clip, joinTruthy, LINE, oneLine, plural, secondsIn, TIME_UNIT, UNIT_SECONDS, WINDOWS };
export { Count, defined, Failure, field, FIELDS, Flag, formatOf, orNull, OUTCOME, Real, Text }; // State
export { CREDIT, errorKind, errorText, LIMIT, MARGIN_TOKENS, readReset, REAL_REPLY_TOKENS, statusIn }; // Errors
export { detailsOf, isHandover, messagesIn, readRounds }; // Rounds
export { BACKOFF, CURES, doubled, endOfWait, IDLE_ROUNDS, isOver, needsRoom, PLAIN_ENDINGS, waitSeconds }; // Policy
export { afterHandover, afterRound, begunAnew, hintsAfter, opened, withHint, woken }; // Changes of state
export { CALL_TO_ACT, DEFAULT_GOAL, endlessRules, hintText, LONGEST_GOAL, PLAIN_HINTS, WORK_RULES }; // For the model
export { banner, countdown, HELD_UP, modelName, PI_PRINT, RESUME, statusLine, UNREADABLE, WAITING }; // For the user
export { goalAt, isInstruction, NO_REPLY, NO_USAGE, shapeContext }; // Context
export { entriesIn, foldAll, fromJson, isFile, realPath, STATE_ENTRY, statOf }; // Store
export { addressBook, addressFile, addressOf, isOtherLivePi, thisPi, writeAddress }; // Who drives the loop
export { abortKeepingQueue, exitWith, isDisposed, isPiItself, isVirtual }; // Pi workarounds
export { compactByPi, isUrgent, troubleOf, writeHandover }; // Steps
export { isOff, Refusal, runningElsewhere, runsElsewhere, stateToBuildOn, turnOff, turnOn }; // Commands
export { bareWords, COMMAND, COMMANDS, DASHES, FILLER, isTemplate, NO_MODEL, readVerb, STOP_WORDS }; // What is typed
export { Loop, LoopPart, start }; // Wiring
export type { Address, Cuts, Endings, EndingRow, Facts, HintRow, Hints, Log, Options, Outcome, State }; // It extends these
export type { Ending, Evidence, Features, Fields, Format, Hint, Lifetime, Moment, Round, StateOf, Step };
export type { End, HintRows, Host, InstructionParts, MaybeText, Message, Model, Opener, Owner, Start };
export type { RoundResult, Stage, TaskStep, Tools, Verb };
export { afterCompaction, afterRun, emptyLog, fold, instruction, next, readRetryAfter, recordOf }; // For tests
