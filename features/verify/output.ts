// Keeps what matters of a check's output, however long it is.
import { stripVTControlCharacters } from "node:util";
import { clip, LINE } from "../../index.ts";
import { MAY_COUNT, TestCounter } from "./counts.ts";
import { findFigure, type ScoreLine } from "./figures.ts";

/** The most characters of an output that the model is shown, of a line that is searched, and of what is held in memory. */
export const OUTPUT_CHARS = 4000;
const LONGEST_LINE = 10_000;
const HELD_CHARS = 50_000;
/** The most lines of an output that the user is shown. */
export const SHOWN_LINES = 10;

const COMPLAINT =
  /(?:FAIL(?:ED|URES?)?|ERROR|not ok|panic(?:ked)?|[Aa]ssert(?:ion)?|[Ee]xpected|fail(?:ed|ing))\b|(?:Error|Exception):|error[:[ ]|[✕✖✗×●]/;

const CRASH =
  /Segmentation fault|core dumped|Bus error|Illegal instruction|Traceback|\b(?:Aborted|Killed|[Ff]atal|FATAL|SIG(?:SEGV|ABRT|BUS|ILL|FPE|KILL))\b|Sanitizer|[Ss]tack overflow|[Oo]ut of memory/;
const FAILURE = new RegExp(`${COMPLAINT.source}|${CRASH.source}`);
/**
 * Matches a mark of success, but only where a test runner puts its verdict: at the start of a line, or after the name
 * of a test.
 */
const SUCCESS = /^[\s[\-=#]{0,40}(?:[✓✔√]|(?:PASS(?:ED)?|ok)(?![\w'"]))|\.\.\. ok$|^\S+::\S+ PASSED\b/;

/**
 * The lines nearest to a failure or to the end, as many as fit. Each repeat of a failure's word counts
 * as one line further away, so that a long list of names cannot crowd out the first assertion.
 */
export function excerpt(
  output: string,
  most: number,
  sizeOf = (line: string): number => line.length + 3,
): string {
  if (output.split("\n").reduce((sum, line) => sum + sizeOf(line), 0) <= most) return output;
  const seen = new Map<string, number>();
  const lines = output
    .split("\n")
    .filter((line) => line.trim())
    .map((text, at, all) => {
      const word = !SUCCESS.test(text) && FAILURE.exec(text)?.[0];
      if (word) seen.set(word, (seen.get(word) ?? -1) + 1);
      const distance = at === all.length - 1 ? 0 : word ? Number(seen.get(word)) : Infinity;
      return { text: clip(text, Math.max(LINE, most / 4)), at, distance };
    });
  // What follows a failure explains it more often than what comes before.
  for (const line of lines)
    line.distance = Math.min(line.distance, (lines[line.at - 1]?.distance ?? Infinity) + 1);
  for (const line of lines.toReversed())
    line.distance = Math.min(line.distance, (lines[line.at + 1]?.distance ?? Infinity) + 1.5);
  for (const line of lines) if (SUCCESS.test(line.text)) line.distance += lines.length;
  let left = most;
  const kept = lines
    .toSorted((a, b) => a.distance - b.distance)
    .filter(({ text }) => (left -= sizeOf(text)) >= 0);
  return kept
    .sort((a, b) => a.at - b.at)
    .map(({ text, at }, i) => (i > 0 && kept[i - 1]?.at !== at - 1 ? text.replace(/^(?:… )?/, "… ") : text))
    .join("\n");
}

export function lastLines(output: string, count = SHOWN_LINES): string {
  const lines = excerpt(output, count, () => 1).split("\n");
  return lines.map((line) => `  ${clip(line, LINE)}`).join("\n");
}

function plainText(output: string): string {
  const lines = stripVTControlCharacters(output).replace(/\r\n?/g, "\n");
  return lines.replace(/[^\P{Cc}\n\t]/gu, "").toWellFormed();
}

/** Where to cut off the start of a long output: at the end of a line, and if possible not inside a failure. */
function quietPlace(output: string): number {
  const around = (at: number): string => output.slice(at - OUTPUT_CHARS, at + OUTPUT_CHARS);
  let at = HELD_CHARS;
  while (at < 1.5 * HELD_CHARS && FAILURE.test(around(at))) at += OUTPUT_CHARS;
  return at + output.slice(at, at + OUTPUT_CHARS).indexOf("\n") + 1;
}

/** Keeps the end of a stream of output, its first failures, its score and its count of tests, in bounded memory. */
export class OutputReader {
  readonly tests = new TestCounter();
  private readonly name?: string;
  private failures = "";
  private last = "";
  private unfinished = "";
  private scoreLine?: ScoreLine;

  constructor(name?: string) {
    this.name = name;
  }

  add(text: string): void {
    const lines = this.unfinished + text;
    const end = Math.max(lines.lastIndexOf("\n"), lines.lastIndexOf("\r")) + 1;
    this.search(lines.slice(0, end));
    this.unfinished = lines.slice(end, end + LONGEST_LINE);
    this.last += text;
    while (this.last.length >= 2 * HELD_CHARS) this.dropStart();
  }

  end(): { output: string; scoreLine?: ScoreLine } {
    this.search(this.unfinished);
    return {
      output: (this.failures + plainText(this.last)).trim(),
      scoreLine: this.scoreLine,
    };
  }

  private dropStart(): void {
    const wantsFailures = this.failures.length < HELD_CHARS;
    const dropped = this.last.slice(0, wantsFailures ? quietPlace(this.last) : HELD_CHARS);
    this.last = this.last.slice(dropped.length);
    if (wantsFailures && FAILURE.test(dropped))
      this.failures += `${excerpt(plainText(dropped), OUTPUT_CHARS)}\n… `;
  }

  private search(lines: string): void {
    if (MAY_COUNT.test(lines)) this.tests.add(plainText(lines));
    const found = findFigure(lines, this.name);
    if (found && (found.plain || !this.scoreLine?.plain)) this.scoreLine = found;
  }
}
