// Turns what follows `/loop` into a verb, or a goal and options.
import { clip, DASHES, joinTruthy, LONGEST_GOAL, readVerb, Refusal, type Verb } from "../../index.ts";
import { type Kind, PATH, SWITCH, type Value } from "../options/kinds.ts";
import { type Given, OPTION_ROWS, type OptionName, optionNamed } from "../options/table.ts";
import { nearMiss, optionMeant, unknownOption } from "./slips.ts";

export interface Command {
  verb?: Exclude<Verb, "resume" | "prepare">;
  goal?: string;
  options: Given;
  warning?: string;
}

const FLAG = new RegExp(String.raw`\s*${DASHES}([a-z][\w-]*)`, "iy");
const END_OF_OPTIONS = new RegExp(String.raw`\s*${DASHES}(?!\S)`, "y");

/** In a goal, the quoted spans are matched only so that the search for flags steps over them. */
const SPAN_OR_FLAG = new RegExp(
  [
    "```[^]*?```|`[^`]*`",
    String.raw`(?<![\p{L}\p{N}])["“„][^"“”„]*(?:(?<![\s=])["”“]|["”](?!\S))`,
    String.raw`(?<![\p{L}\p{N}])['‘](?:[^'‘’]|(?<=\p{L})['’](?=\p{L}))*(?<![\s=])['’](?!\p{L})`,
    String.raw`(?<!\S)(?<dashes>${DASHES}|-)(?:(?<name>[a-zA-Z][\w-]*)|(?!\S))`,
  ].join("|"),
  "gu",
);

const QUOTED_VALUE = new RegExp(
  [
    String.raw`^"(?<escaped>(?:[^"\\]|\\[^])*)"(?!\S)`,
    "^'(?<plain>[^']*)'(?!\\S)|^`(?<ticked>[^`]*)`(?!\\S)",
    String.raw`^[“„](?<curly>(?:[^“”]|“[^“”]*”)*)[”“](?!\S)`,
    String.raw`^‘(?<curlySingle>(?:[^‘’]|’(?=\w))*)’(?!\S)`,
  ].join("|"),
);

/** A limit with a space too many or too few, at the end of the goal. */
const STRAY_LIMIT = /(?:[^\s-]--|\S[—–]|-- |[—–] )(max(?:-\w+)?)[ =][\d$][\w.]*$/i;

const USE_A_FILE = "The goal is over 100,000 characters. Put it in a file and use --file.";

/** Turns what follows `/loop` into a command, or throws a Refusal. */
export function parseCommand(typed: string): Command {
  const text = typed.trim();
  if (text.length > 2 * LONGEST_GOAL) throw new Refusal(USE_A_FILE);
  if (/^[-—–]{1,2}(?:help|h)$|^\?$/i.test(text)) return { verb: "help", options: {} };
  const options: Given = {};
  const start = readOptions(text, 0, options);
  END_OF_OPTIONS.lastIndex = start;
  if (END_OF_OPTIONS.test(text)) {
    return withGoal(text.slice(END_OF_OPTIONS.lastIndex).trim(), options);
  }

  const body = text.slice(start);
  const { end, otherFlags } = scanGoal(body);
  const goal = body.slice(0, end).trim();
  const extra = body.slice(readOptions(body, end, options)).trim();
  if (extra) {
    const meant = optionMeant(extra);
    const advice = meant
      ? `Did you mean --${meant}?`
      : "Options go before or after the whole goal, and a value with spaces needs quotes.";
    throw new Refusal(`"${clip(extra, 40)}" follows --${Object.keys(options).at(-1)}. ${advice}`);
  }

  const [stray, name = ""] = STRAY_LIMIT.exec(goal.slice(-40)) ?? [];
  if (stray) throw unknownOption(stray, name.toLowerCase());
  const limit = clip(limitEndingGoal(goal) ?? "", 40);
  if (limit) {
    throw new Refusal(
      `A "--" or a lone quote makes "${limit}" part of the goal. As a limit, put it first: /loop ${limit} <goal>. As text, put "--" first: /loop -- <goal>.`,
    );
  }

  const verb = readVerb(goal);
  if (verb === "resume") return { options };
  if (verb === "prepare") return { options: { ...options, prepare: true } };
  if (verb && Object.keys(options).length > 0) throw new Refusal(`/loop ${goal} takes no options.`);
  if (verb) return { verb, options };
  const warning = goalWarning(goal, otherFlags);
  return warning ? { ...withGoal(goal, options), warning } : withGoal(goal, options);
}

export function withGoal(goal: string, options: Given): Command {
  if (goal.length > LONGEST_GOAL) throw new Refusal(USE_A_FILE);
  return goal ? { goal, options } : { options };
}

/** Reads a run of options into `options`, and returns the position after it. */
function readOptions(text: string, from: number, options: Given): number {
  let at = from;
  for (;;) {
    FLAG.lastIndex = at;
    const [typed, word] = FLAG.exec(text) ?? [];
    if (!typed || !word) return at;
    const name = word.toLowerCase();
    const kind = optionNamed(name)?.kind;
    if (!kind) throw unknownOption(typed, name);
    if (Object.hasOwn(options, name)) throw givenTwice(name);
    at += typed.length;
    const rest = text.slice(at);
    const bare = kind === SWITCH && !/^(?:\S|\s+off\s*(?:$|\s[-—–−]))/i.test(rest);
    const gap = /^(?:=|\s*)/.exec(rest)?.[0].length ?? 0;
    const read = bare ? undefined : readValue(name, kind, rest.slice(gap));
    options[name as OptionName] = read ? read.value : true;
    if (read) at += gap + read.length;
  }
}

function givenTwice(name: string): Refusal {
  const both: Record<string, string> = {
    check: '--check "first && second"',
    allow: '--allow "first second"',
    protect: '--protect "first second"',
  };
  const cure = both[name] ? `For both, write ${both[name]}.` : "Give it once.";
  return new Refusal(`--${name} is given twice, and one would be lost. ${cure}`);
}

/** Reads the value at the start of `text`, and says how many characters it took. */
function readValue(name: string, kind: Kind, text: string): { value: Value | null; length: number } {
  if (kind === PATH && text.startsWith('@"')) {
    const { value, length } = readValue(name, kind, text.slice(1));
    return { value, length: length + 1 };
  }
  const quoted = QUOTED_VALUE.exec(text);
  if (!quoted && /^["'`“„‘]/.test(text)) {
    throw new Refusal(
      `The quote after --${name} does not close at the end of its value. Write \\" for an inner quote.`,
    );
  }
  const raw = quoted?.[0] ?? (kind.units ?? /^\S*/).exec(text)?.[0] ?? "";
  if (/^(?:off|false)$/i.test(raw)) return { value: null, length: raw.length };
  const { escaped, plain, ticked, curly, curlySingle } = quoted?.groups ?? {};
  // Whatever curled the outer quotes has changed the inner quotes and dashes too.
  const straightened = (curly ?? curlySingle)
    ?.replace(/[“”„]/g, '"')
    .replace(/[‘’]/g, "'")
    .replace(/(?<!\S)[—–]/g, "--");
  const inner = escaped?.replace(/\\(["\\])/g, "$1") ?? plain ?? ticked ?? straightened;
  const value = /^[-—–−]/.test(raw) ? undefined : kind.read(inner ?? raw, inner !== undefined);
  if (value === undefined) {
    throw new Refusal(`--${name} takes ${kind.expects}${raw ? `, not ${clip(raw, 40)}` : ""}.`);
  }
  return { value, length: raw.length };
}

/** Finds where the trailing options begin, and which other `--words` the goal holds. */
function scanGoal(text: string): { end: number; otherFlags: Set<string> } {
  const otherFlags = new Set<string>();
  const strict = OPTION_ROWS.filter(([, option]) => !option.prose);
  let goalUpTo = 0;
  for (const match of text.matchAll(SPAN_OR_FLAG)) {
    const { dashes, name: word } = match.groups ?? {};
    if (dashes === "--" && !word) goalUpTo = Infinity;
    if (!word) continue;
    const name = word.toLowerCase();
    const option = optionNamed(name);
    if (match.index >= goalUpTo && option && dashes !== "-") {
      goalUpTo = (option.prose && textAfterOptions(text, match.index)) || 0;
      if (!goalUpTo) return { end: match.index, otherFlags };
    }
    const mistyped = dashes === "-" ? option || name.startsWith("max-") : nearMiss(name, strict);
    if (match.index >= goalUpTo && mistyped && !option?.prose) throw unknownOption(match[0], name);
    if (dashes === "--" || (option && dashes !== "-")) otherFlags.add(match[0]);
  }
  return { end: text.length, otherFlags };
}

/** Steps over a run of `prose` options. If text follows it, gives the position of that text. */
function textAfterOptions(text: string, from: number): number | undefined {
  for (let at = from; text.slice(at).trimStart();) {
    FLAG.lastIndex = at;
    const [typed, word = ""] = FLAG.exec(text) ?? [];
    const option = optionNamed(word.toLowerCase());
    if (!typed || !option) return at;
    if (!option.prose) break;
    at += typed.length;
    const gap = (option.kind === SWITCH ? /^(?:=|\s+(?=off\b))?/ : /^(?:=|\s*)/).exec(text.slice(at));
    at += gap?.[0].length ?? 0;
    const value = QUOTED_VALUE.exec(text.slice(at)) ?? (option.kind.units ?? /^\S*/).exec(text.slice(at));
    at += value?.[0].length ?? 0;
  }
  return undefined;
}

/** The limit, and any options after it, that a goal ends in. A `--` or a lone quote has hidden it from the scan. */
function limitEndingGoal(goal: string): string | undefined {
  const flags = [...goal.matchAll(new RegExp(String.raw`(?<!\S)${DASHES}([a-z-]+)[\s=]+[\d$.]`, "gi"))];
  const at = flags.findLast(([, name = ""]) => optionNamed(name.toLowerCase())?.group === "Limits")?.index;
  if (at === undefined) return undefined;
  const end = goal.slice(at);
  try {
    return readOptions(end, 0, {}) === end.length ? end : undefined;
  } catch {
    // A bad value is still meant as a limit, unless it closes a quotation.
    return /^[^\s=]+[\s=]+[\w$.,!]+$/.test(end) ? end : undefined;
  }
}

function goalWarning(goal: string, otherFlags: Set<string>): string {
  const kept = clip([...otherFlags].join(" "), 80);
  const meant = optionMeant(goal);
  return joinTruthy(
    "\n",
    kept && `Not read as an option, but kept as goal text: ${kept}`,
    meant && `All of this is the goal. To ${optionNamed(meant)?.help}, use --${meant}.`,
  );
}
