// The one rule for when two calls, two rounds or two failures of the check are the same.
import { hash } from "node:crypto";
import { isProgress, PROGRESS_FILE } from "../util/files.ts";
import { type Call, editedPath } from "./work.ts";

const TIMING = /(?<![\d.])[\d.]+ ?(?:[mµun]?s|secs?|seconds?)\b|duration_ms:? [\d.]+/;
/** On a line that has a timing, this is a share of the time. */
const PERCENTAGE = /(?<![\d.])[\d.]+ ?%/g;

/** What differs between two runs that are otherwise the same. Any other figure may be progress. */
const INCIDENTAL = [
  // Temporary paths: only the part that was made up for this run.
  /(?:\/tmp|\/var\/folders\/[^\s/]+\/[^\s/]+\/T|\\Temp)[/\\]+[\w.-]+|(?:pytest|\.\.\.\w{0,6})-\d+/,
  // Clocks.
  /\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d(?:[.,]\d+)?|(?<=[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d|\b1\d{9}(?:\d{3}){0,3}(?:\.\d+)?\b/,
  TIMING,
  // Process and thread ids, and seeds.
  /\b(?:[Pp]?[Pp]id|P?PID|[Pp]rocess|[Tt]hread|tid|TID|goroutine|LWP|[Ss]eed)[\s:=#"'-]{0,3}\d+/,
  /\(node:\d+\)|==\d+==|(?<=[a-z])\[\d{2,7}\]:|(?<=' )\(\d+\)(?= panicked)|(?<=line \d{1,6}:) +\d+(?= [A-Z])/,
  // Addresses, of memory and of local ports, and ids that are drawn at random.
  /0x[\da-fA-F]{6,}|(?<=localhost|127\.0\.0\.1|\[::1\]):\d{5}\b|\b[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b/,
];
const ANY_INCIDENTAL = new RegExp(INCIDENTAL.map(({ source }) => source).join("|"), "g");

/** Equal for two outputs that differ only in what is incidental, in padding and in the order of their lines. */
export function outputHash(output: string): string {
  const lines = output
    .replace(/^.+$/gm, (line) =>
      line.includes("%") && TIMING.test(line) ? line.replace(PERCENTAGE, "") : line,
    )
    .replace(ANY_INCIDENTAL, "")
    .replace(/[ \t()]/g, "")
    .split("\n");
  return shortHash(lines.toSorted().join("\n"));
}

const shortHash = (text: string): string => hash("sha1", text).slice(0, 10);

function fingerprint({ name, args, result }: Call): string {
  const hashes = result.map((block) => (block.type === "text" ? outputHash(block.text) : block.data));
  return shortHash(JSON.stringify([name, args, hashes]));
}

/**
 * The fingerprints of a round's calls. The progress file is no work and no news: a call that only reads or writes it
 * is left out, and a command that also does so counts by its result alone.
 */
export function workOf(calls: Call[]): string[] {
  const fingerprints = calls.flatMap((call) => {
    const { path, command } = call.args;
    if (typeof path === "string") return isProgress(path) ? [] : fingerprint(call);
    if (!String(command).includes(PROGRESS_FILE)) return fingerprint(call);
    const withoutText = String(command).replace(/<<[^]*|"[^"]*"|'[^']*'/g, "");
    return /[;&|\n]/.test(withoutText.trim()) ? fingerprint({ ...call, args: {} }) : [];
  });
  return [...new Set(fingerprints)];
}

/** The most calls that make a short cycle. */
const CYCLE = 10;

/** How often a tool call has repeated earlier ones of the same run. */
export interface Repeat {
  times: number; // How often it has given this result since a file last changed.
  inARow: number; // How often it has done so with no other call in between.
  circling: number; // How many calls in a row have been among the latest few, counting the new call that began the series.
}

/** Counts repeated tool calls, for every rule that looks for them. */
export class Repeats {
  private readonly edits = new Set<string>();
  private readonly times = new Map<string, number>();
  private latest: string[] = [];
  private inARow = 0;
  private circling = 0;

  add(call: Call): Repeat {
    const key = fingerprint(call);
    if (editedPath(call).some((path) => !isProgress(path)) && !this.edits.has(key)) {
      this.edits.add(key);
      this.filesChanged();
    }
    const times = (this.times.get(key) ?? 0) + 1;
    this.times.set(key, times);
    this.inARow = this.latest.at(-1) === key ? this.inARow + 1 : 1;
    this.circling = this.latest.includes(key) ? this.circling + 1 : 1;
    this.latest = [...this.latest.filter((other) => other !== key), key].slice(-CYCLE);
    return { times, inARow: this.inARow, circling: this.circling };
  }

  roundEnded(): void {
    this.circling = 0;
  }

  filesChanged(): void {
    this.times.clear();
  }
}
