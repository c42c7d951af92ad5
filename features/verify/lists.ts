// The Markdown files that a goal stands on, and their open boxes.
import { dirname, relative } from "node:path";
import { isFile, oneLine, type State, statOf } from "../../index.ts";
import { expandPath, isInside, peek } from "../files.ts";
import { QUOTED } from "../text.ts";

/** Bytes that are read of a file, names that are tried in it, and characters of the longest name. */
export const LONGEST_FILE = 262_144;
const MOST_MENTIONS = 200;
const LONGEST_PATH = 200;

interface Specification {
  name: string;
  text: string;

  fault?: string; // Why the text is not the whole file.
}

/** `--file`, and the Markdown files that the goal names. */
export function namedLists({ goal, options }: State, cwd: string): string[] {
  return [...new Set([expandPath(cwd, options.file ?? ""), ...markdownFiles(goal, [cwd])].filter(isFile))];
}

/** Those, and the project's files that they name. */
export function specifications(state: State, cwd: string): Specification[] {
  const named = namedLists(state, cwd);
  const mentioned = named
    .flatMap((path) => markdownFiles(readList(path).text, [dirname(path), cwd]))
    .filter((path) => isInside(cwd, path));
  return [...new Set([...named, ...mentioned])].map((path) => ({
    name: relative(cwd, path),

    ...readList(path),
  }));
}

function readList(path: string): Pick<Specification, "text" | "fault"> {
  const [bytes, size] = [peek(path, "start", LONGEST_FILE), statOf(path)?.size ?? 0];
  if (bytes.includes(0))
    return { text: "", fault: "it is not UTF-8 text, and may have been saved as UTF-16" };
  const text = new TextDecoder().decode(bytes);
  if (size > LONGEST_FILE) return { text, fault: `it is too long, at over ${LONGEST_FILE / 1024} KiB` };
  return bytes.length < size ? { text, fault: "it cannot be opened" } : { text };
}

export function markdownFiles(text: string, folders: string[]): string[] {
  return markdownIn(text).flatMap(
    (names) => names.flatMap((name) => folders.map((folder) => expandPath(folder, name))).find(isFile) ?? [],
  );
}

/**
 * For each `.md` in a text, the names that may end there, longest first. Many scripts set no space
 * around a name, and a name may hold spaces, so only the files can tell where it begins.
 */
function markdownIn(text: string): string[][] {
  const ends = [...text.matchAll(/\.(?:md|markdown)(?![a-z\d]|\.[a-z])/gi)].slice(0, MOST_MENTIONS);
  return ends.map(({ 0: suffix, index }) => {
    const before =
      text
        .slice(Math.max(0, index - LONGEST_PATH), index)
        .split("\n")
        .at(-1) ?? "";
    const starts = before.matchAll(/(?<![\w./\\-])\S|(?<![/\\])[^\s!-~]/gu);
    return Array.from(starts, (start) => before.slice(start.index) + suffix);
  });
}

/** Only a tick closes a box. One with any other sign, such as `[/]`, is at most begun. */
export function openBoxesIn(text: string): string[] {
  const prose = text.replace(/^[ \t]*(```|~~~)[^]*?^[ \t]*\1|<!--(?:(?!<!--)[^])*?-->/gm, "");
  const boxes = prose.matchAll(
    /^[ \t>]*(?:[-*+]|\d+[.)])[ \t]+(\[(?:[^\]\p{L}\p{N}✓✔✅\n]| {0,3})\](?![([]).*)/gmu,
  );
  return [...boxes].map(([, box = ""]) => oneLine(box, QUOTED));
}
