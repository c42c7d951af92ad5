// When two calls, two rounds or two failures of the check count as the same.
import { hash } from "node:crypto";
import { withoutFigures } from "../../index.ts";
import { isProgress } from "../files.ts";
import type { Call } from "./work.ts";

/** These, and the name of Pi's spill file, differ between runs that are otherwise the same. */
const TIMINGS = /(?<![\d.])[\d.]+ ?(?:[mµn]?s|seconds?)\b|duration_ms:? [\d.]+|Full output: \S+/g;

export function fingerprint({ name, args, result }: Call): string {
  return hash("sha1", JSON.stringify([name, args]) + JSON.stringify(result).replace(TIMINGS, ""));
}

/** Equal for two runs of a program that differ only in timings, padding and the order of their lines. */
function steadied(output: string, more: (text: string) => string): string {
  return more(output.replace(TIMINGS, ""))
    .replace(/[ \t()]/g, "")
    .split("\n")
    .toSorted()
    .join("\n");
}

/** The instruction asks for the progress file every round, so keeping it is no sign of progress. */
function keepsProgress({ args }: Call): boolean {
  if (typeof args.path === "string") return isProgress(args.path);
  const writer = /^(?:echo|printf|cat)\b[^>\n]*>>? *(\S+)(?: *<<|\s*$)/;
  return isProgress(writer.exec(String(args.command))?.[1] ?? "");
}

export function workOf(calls: Call[], skipProgress: boolean): string {
  const others = skipProgress ? calls.filter((call) => !keepsProgress(call)) : [];
  // A count of what fails or passes is the one figure that is news.
  const counts = /\b\d+ (?:fail|pass|error)|\b(?:fail|pass|error)(?:ed|ing|s|ures)?:? \d+/gi;
  const gist = (text: string): unknown => [
    steadied(text, withoutFigures),
    text.replace(TIMINGS, "").match(counts),
  ];
  const work = (others.length > 0 ? others : calls).map(({ name, args, result }) => [
    name,
    args,
    result.map((block) => (block.type === "text" ? gist(block.text) : block.data)),
  ]);
  return hash("sha1", JSON.stringify(work)).slice(0, 12);
}

/** Counts stay in it: fewer failures are progress. */
export function failureHash(output: string): string {
  const withoutClock = (text: string): string => text.replace(/\d\d:\d\d:\d\d(?:\.\d+)?|0x[\da-f]{8,}/g, "");
  return hash("sha1", steadied(output, withoutClock)).slice(0, 12);
}
