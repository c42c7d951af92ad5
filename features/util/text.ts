// Small pieces of text that many features read or write.
import { clip, LINE, oneLine, UNIT_SECONDS } from "../../index.ts";

/**
 * The most characters of names or a line inside a message, of a commit's subject, of a report, and of a line on the
 * screen.
 */
export const QUOTED = 150;
export const SUBJECT = 72;
export const LONGEST_REPORT = 4000;
export const SCREEN_WIDTH = 78;

export function tail(text: string, most: number): string {
  return text.slice(Math.max(0, text.length - Math.floor(most))).toWellFormed();
}

export function listed(paths: string[]): string {
  return oneLine([...new Set(paths)].join(", "), QUOTED);
}

/** The first few of some names, and how many more there are of a `total`. */
export function someOf(names: string[], most: number, total = names.length): string {
  const shown = names.slice(0, most).map((name) => oneLine(name));
  return shown.join(", ") + (total > shown.length ? `, and ${total - shown.length} more` : "");
}

/** The newest items that fit in `most` characters, in their order. Each is cut to `each`, but to no less than a line. */
export function newest(items: string[], each: number, most: number): string {
  let text = "";
  for (const item of items.toReversed()) {
    const line = `${clip(item, Math.max(LINE, each))}\n`;
    if (text.length + line.length <= most) text = line + text;
  }
  return text.trimEnd();
}

export const quotedLines = (text: string): string => text.replace(/^/gm, "> ");

export function quote(value: string | number | boolean): string {
  return `"${String(value).replace(/["\\]/g, "\\$&")}"`;
}

/** Any text as one word of a POSIX shell. */
export const singleQuoted = (text: string): string => `'${text.replaceAll("'", "'\\''")}'`;

/**
 * Text as one word of a command that the user will paste. Double quotes mean the same in cmd.exe, PowerShell and a POSIX shell.
 * Text that one of them would expand gets single quotes, which cmd.exe does not know.
 */
export function shellWord(text: string): string {
  if (/^[\w./:+-]+$/.test(text)) return text;
  return /["$`\\%!“”„]/.test(text) ? singleQuoted(text) : `"${text}"`;
}

/** Splits at spaces. A quote that opens a word keeps its spaces, as in Pi's prompt templates. */
export function splitWords(text: string): string[] {
  const words = text.matchAll(/(["'])((?:\\\1|(?!\1)[^])*)\1(\S*)|\S+/g);
  return [...words].map(([word, mark, inner = "", rest]) =>
    mark ? inner.replaceAll(`\\${mark}`, mark) + rest : word,
  );
}

export function writeDuration(seconds: number): string {
  let text = "";
  let left = seconds;
  for (const [unit, size] of Object.entries(UNIT_SECONDS)) {
    const amount = unit === "s" ? Number(left.toFixed(3)) : Math.floor(left / size);
    if (amount > 0) text += amount + unit;
    left -= amount * size;
  }
  return text || "0s";
}

export const roughly = (seconds: number): string => writeDuration(Math.round(seconds));

export function clockTime(at: number, now: number): string {
  const day = { day: "numeric", month: "short" } as const;
  const today = new Date(at).toDateString() === new Date(now).toDateString();
  return new Date(at).toLocaleString("en-GB", { hour: "2-digit", minute: "2-digit", ...(today ? {} : day) });
}
