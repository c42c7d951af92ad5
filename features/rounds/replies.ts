// Reads a reply's own words: its markers, and the line that says what was done.
import { clip, LINE, LONGEST_GOAL, oneLine } from "../../index.ts";
import { LONGEST_REPORT, SUBJECT } from "../util/text.ts";

const BLOCKED = /^ {0,3}(?:(?:[-*+•]|\d+[.)]|#+) +)?[*_]{0,3}LOOP_BLOCKED(?!_?[^\W_])(.*)/;
const DENIAL = /^\W*(?:no|none|false|n\/a|not (?:blocked|yet|any ?more))(?:\W*$|[,.])/i;
/** Matches what follows a marker that is only mentioned: as the subject of a sentence, in a question, or in a condition. */
const MENTION =
  /^(?:\?| +(?:is|was|will|would|can|should|has|does|must|means)(?:n['’]?t|not)?\b|\W*(?:only )?(?:if|when|once|after|until)\b)/i;

/** The lines of a reply that are its own words: not code, a quotation or inline thinking. */
export function proseLines(reply: string): string[] {
  const lines: string[] = [];
  let closer: string | undefined;
  for (const line of reply.split(/\r?\n/)) {
    if (closer) {
      const fenced = /^[`~]/.test(closer);
      if (fenced ? line.trim().startsWith(closer) : line.includes(closer)) closer = undefined;
    } else if (line.trim()) {
      closer = closerOf(line.trim());
      lines.push(line);
    }
  }
  return lines;
}

/** What ends the fence, quotation or inline thinking that this line leaves open. */
function closerOf(line: string): string | undefined {
  const opener = /^(?:`{3,}|~{3,}|["“]|<think(?:ing)?>)/.exec(line)?.[0];
  const closer = opener?.replace("“", "”").replace("<", "</");
  return closer && !line.includes(closer, opener?.length) ? closer : undefined;
}

/** What a reply says that it is blocked by. A line that only denies or mentions a block is none. */
export function blockIn(reply: string): string | undefined {
  const lines = reply.includes("LOOP_BLOCKED") ? proseLines(reply) : [];
  const causes = lines.flatMap((line, i) => {
    const after = BLOCKED.exec(line)?.[1]?.slice(0, LINE);
    const words = after?.replace(/[*_]/g, "") ?? "";
    if (after === undefined || DENIAL.test(words) || MENTION.test(words)) return [];
    return oneLine(after.replace(/^[\s*_:.—–-]+/, "") || (lines[i + 1] ?? ""));
  });
  return causes.at(-1);
}

/** The words of headings and lead-ins that say nothing about the work. */
const EMPTY_WORDS = new Set(
  `a accomplished all alright an and are been below brief change changed changes complete completed did do done
  excellent final finished following for good great has have here i in is it iteration key loop made my now of ok
  okay overview perfect progress recap report result results round s so status step success successfully summary
  sure task that the this tl dr update updates ve was we what work`.split(/\s+/),
);

export function saysSomething(line: string): boolean {
  return (line.toLowerCase().match(/\p{L}+/gu) ?? []).some((word) => !EMPTY_WORDS.has(word));
}

/** The first line of a reply that says what was done, without its markup. */
export function headline(reply: string): string {
  const lines = ownWords(reply).map(withoutMarkup);
  return oneLine(lines.find(saysSomething) ?? lines[0] ?? "", SUBJECT);
}

export const withoutMarkup = (line: string): string =>
  line.slice(0, LONGEST_REPORT).replace(/^\s*(?:(?:#+|[-*+•>]|\d+[.)])\s+)*|\*\*/g, "");

const ANY_MARKER = /[*_`]{0,3}(?:LOOP_(?:DONE|BLOCKED|NOTE)|<promise> *COMPLETE *<\/promise>)[*_`:.]{0,5} ?/g;

/** A reply's lines of prose, without code, tables and markers. */
export function ownWords(reply: string): string[] {
  return proseLines(reply.slice(0, LONGEST_GOAL))
    .filter((line) => !/^\s*(?:```|~~~|<think|\|)/.test(line))
    .map((line) => line.replace(ANY_MARKER, ""))
    .filter((line) => withoutMarkup(line).trim());
}

/** A report as a commit's body: without markers, and without what the subject says. */
export function bodyOf(report: string, subject: string): string {
  const start = subject.replace(/…$/, "");
  const lines = report.replaceAll("\0", "").replace(ANY_MARKER, "").split("\n");
  const texts = lines.map((line) => oneLine(withoutMarkup(line), LONGEST_REPORT));
  const at = texts.findIndex((text) => (start === subject ? text === subject : text.startsWith(start)));
  const rest = texts[at]?.slice(start.length);
  const body = at < 0 ? lines : lines.with(at, rest ? `…${rest}` : "");
  return clip(
    body
      .join("\n")
      .replace(/\n{3,}/g, "\n\n")
      .trim(),
    LONGEST_REPORT,
  );
}
