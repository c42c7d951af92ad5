// Finds the score in a check's output, and reads it in the unit of the first.
import { stripVTControlCharacters } from "node:util";
import { oneLine, secondsIn } from "../../index.ts";
import { QUOTED } from "../util/text.ts";
import type { CheckResult } from "./state.ts";

/** Characters that are read around the name of a figure. */
const AROUND_NAME = { before: 72, after: 300 };

/** What a unit measures, and how many of the smallest it holds. */
interface Unit {
  kind: string;
  size: number;
}

const TIME_UNITS: [RegExp, number][] = [
  [/^(?:ns|nsec|nanoseconds?)$/i, 1e-9],
  [/^(?:[uµμ]s|usec|microseconds?)$/i, 1e-6],
  [/^(?:ms|msec|millis|milliseconds?)$/i, 1e-3],
  [/^(?:s|secs?|seconds?)$/i, 1],
  [/^(?:m|mins?|minutes?)$/i, 60],
  [/^(?:h|hrs?|hours?)$/i, 3600],
];

const UNIT = /^[ \u00a0]?(?:([kKMG])(?![\p{L}\d]) ?)?(\p{L}+)?(?:\/(\p{L}+))?/u;

const NUMBER =
  /^([-+−]?)\s*((?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?)(?![.,'’_ ]?\d)/i;

/** Matches a time such as 1:02.5 or 1m2.5s. */
const CLOCK_TIME = /^\d+(?::\d\d){1,2}(?:\.\d+)?/;
const LONG_TIME = /^\d+(?: ?(?:min|[dhm])|s(?=\d))(?: ?[\d.]+ ?(?:ms|min|[hms])(?![a-z])){1,3}/;

function unitNamed(word = ""): Unit | undefined {
  const time = TIME_UNITS.find(([pattern]) => pattern.test(word));
  if (time) return { kind: "time", size: time[1] };
  const [bytes, prefix = " ", binary] = /^(?:([kmgt])(i)?b|b|bytes?)$/i.exec(word) ?? [];
  return bytes
    ? { kind: "size", size: (binary ? 1024 : 1000) ** " kmgt".indexOf(prefix.toLowerCase()) }
    : undefined;
}

/** The unit at the start of a text. A word that is no time or size, such as "tests", is none. */
function unitAt(text: string): Unit & { name: string } {
  const [all = "", prefix = "", above, below] = UNIT.exec(text) ?? [];
  const [top, bottom] = [unitNamed(above), unitNamed(below)];
  const size = (1000 ** " KMG".indexOf(prefix.toUpperCase() || " ") * (top?.size ?? 1)) / (bottom?.size ?? 1);
  return {
    kind: `${top?.kind ?? ""}/${bottom?.kind ?? ""}`,
    size,
    name: top || bottom ? all.trim() : prefix,
  };
}

function secondsOf(time: string): number {
  return time.includes(":")
    ? time.split(":").reduce((sum, part) => sum * 60 + Number(part), 0)
    : secondsIn(time);
}

/** The figure at the start of a text, its unit, and what follows the two. One that is read only in part is none. */
export function figureAt(text: string): { value: number; unit: string; rest: string } | undefined {
  const [time] = CLOCK_TIME.exec(text) ?? LONG_TIME.exec(text) ?? [];
  if (time) {
    const [value, rest] = [Number(secondsOf(time).toPrecision(15)), text.slice(time.length)];
    return Number.isNaN(value) || /^[,.:]?\d/.test(rest) ? undefined : { value, unit: "s", rest };
  }
  const [number = "", sign, digits] = NUMBER.exec(text) ?? [];
  const value = Number(digits?.replaceAll(",", ""));
  const after = text.slice(number.length);
  if (!Number.isFinite(value) || /^(?:[a-z]+| ?(?:[hm]|min) ?)\d/i.test(after)) return undefined;
  const { name } = unitAt(after);
  const rest = name ? after.trimStart().slice(name.length) : after;
  return { value: sign && sign !== "+" ? 0 - value : value, unit: name, rest };
}

/** Of a range in brackets, as in `[low estimate high]`, the middle counts. */
function withoutBrackets(text: string): string {
  const inner = /^\[([^\]]{1,200})\]/.exec(text)?.[1];
  const figures = inner?.trim().split(/\s+(?=[-+−]?[\d.])/);
  if (!figures) return text;
  return figures.length === 1 || figures.length === 3 ? (figures[(figures.length - 1) / 2] ?? "") : "";
}

/** The text of the figure that a name stands beside: empty if that is in doubt, undefined if there is none. */
function figureBeside(before: string, name: string, after: string): string | undefined {
  const labelled = /^["']?(?: ?\([^()]*\))?\s*[:=]\s*["']?(?=\[?[-+−]?\.?\d)(.*)/.exec(after)?.[1];
  if (labelled) return withoutBrackets(labelled);
  const [, ahead, between] =
    /(?<![^\s(=|])([-+−]?\.?\d[\d.,]*(?<![.,])[\p{L}%]*)(\s\p{L}+)?\s+$/u.exec(before) ?? [];
  const behind = /^[\s|]+([-+−]?\.?\d.*)/.exec(after)?.[1];
  const isUnit = name.includes("/") || unitNamed(name);
  if (ahead && !between && isUnit) return `${ahead} ${name}`;
  if (!behind) return ahead && `${ahead}${between ?? ""}`;
  const inTable = /^%?[\s|]+[-+−]?\.?\d/.test(figureAt(behind)?.rest ?? "");
  return inTable || (ahead && !between) ? "" : behind;
}

/** A line that gives the score, and its text from the figure on. A line like `NAME: 12` is `plain`. */
export interface ScoreLine {
  line: string;
  text: string;
  plain: boolean;
}

/**
 * Finds the line with the score: the last one like `NAME: 12` or, without one, the last in which the name stands
 * beside a figure.
 */
export function findFigure(output: string, name?: string): ScoreLine | undefined {
  const word = (name ?? "score").replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  const one = word.replace(/(?<=\w{3})ies$/, "y").replace(/(?<=\w{3})(e?)s$/, (_plural, e) => e && "e?");
  if (!new RegExp(`${word}|${one}`, "i").test(output)) return undefined;
  const label = new RegExp(name ? String.raw`^\s*(?:METRIC\s+)?${word}\s*[:=]` : String.raw`^\s*score:`, "i");
  const lines = stripVTControlCharacters(output).split(/[\r\n]/);
  const plain = lines.findLast((line) => label.test(line));
  if (plain) return { line: plain, text: withoutBrackets(plain.replace(label, "").trim()), plain: true };
  // "1 error" gives `errors`, but the "error: …" of a message does not.
  const either = String.raw`${word}|(?<=(?<![\d:.,])1 (?:\p{L}+ )?)${one}|${one}(?= ?[:=] ?1\s*$)`;
  const mention = new RegExp(String.raw`(?<![\p{L}\p{N}_-])(?:${either})(?![\p{L}\p{N}_-])`, "giu");
  for (const line of name ? lines.toReversed() : []) {
    const texts = [...line.matchAll(mention)].flatMap(({ 0: found, index }) => {
      const end = index + found.length;
      const before = line.slice(Math.max(0, index - AROUND_NAME.before), index);
      return figureBeside(before, found, line.slice(end, end + AROUND_NAME.after)) ?? [];
    });
    const values = new Set(texts.map((text) => figureAt(text)?.value));
    if (texts.length > 0) return { line, text: values.size === 1 ? (texts[0] ?? "") : "", plain: false };
  }
  return undefined;
}

/** The score in the unit of the first reading, or why there is none. */
export function scoreOf({ line, text }: ScoreLine, first: string | null): Partial<CheckResult> {
  const figure = figureAt(text);
  const quoted = `"${oneLine(line, QUOTED)}" is ignored`;
  if (!figure) return { warning: `${quoted}: it gives no one clear number, such as 87.5.` };
  // A bare 0 is the same in every unit.
  if (figure.value === 0 && !figure.unit) return { score: 0, line };
  const unit = first ?? figure.unit;
  const [from, to] = [unitAt(figure.unit), unitAt(unit)];
  if (from.kind !== to.kind) {
    return {
      warning: `${quoted}: the first reading was ${unit ? `in ${unit}` : "a bare number"}, and this cannot be converted.`,
    };
  }
  const converted = Number(((figure.value * from.size) / to.size).toPrecision(12));
  return { score: from.size === to.size ? figure.value : converted, unit, line };
}
