// The Markdown files that a goal stands on, and their open boxes.
import { dirname, relative } from "node:path";
import { isFile, joined, Loop, oneLine, type State } from "../../index.ts";
import { expandPath, peek } from "../files.ts";
import type { Patch } from "../rounds/state.ts";
import { QUOTED } from "../text.ts";

/** Bytes that are read of a file, names that are tried in it, and characters of the longest name. */
export const LONGEST_FILE = 262_144;
const MOST_MENTIONS = 200;
const LONGEST_PATH = 200;
const SHOWN_BOXES = 20;

/** The text of `--file`, of the Markdown files that the goal names, and of those that these name. */
export function specifications({ goal, options }: State, cwd: string): { name: string; text: string }[] {
  const read = (path: string): string => new TextDecoder().decode(peek(path, "start", LONGEST_FILE));
  const named = [expandPath(cwd, options.file ?? ""), ...markdownFiles(goal, [cwd])].filter(isFile);
  const mentioned = [...new Set(named)].flatMap((path) => markdownFiles(read(path), [dirname(path), cwd]));
  return [...new Set([...named, ...mentioned])].map((path) => ({
    name: relative(cwd, path),
    text: read(path),
  }));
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

export function openBoxesIn(text: string): string[] {
  const prose = text.replace(/^[ \t]*(```|~~~)[^]*?^[ \t]*\1|<!--(?:(?!<!--)[^])*?-->/gm, "");
  const boxes = prose.matchAll(/^[ \t>]*(?:[-*+]|\d+[.)])[ \t]+\[[ \u00a0]\](.*)/gm);
  return [...boxes].map(([, item = ""]) => oneLine(item, QUOTED));
}

export async function countBoxes({ ctx }: Loop, state: State): Promise<Patch> {
  const boxes = specifications(state, ctx.cwd).flatMap(({ text }) => openBoxesIn(text));
  return { boxes, found: { openBoxes: boxes.length } };
}

export function boxList(boxes: string[]): string {
  const more = boxes.length - SHOWN_BOXES;
  return joined(
    "\n",
    ...boxes.slice(0, SHOWN_BOXES).map((box) => `- [ ] ${box}`),
    more > 0 && `… and ${more} more`,
  );
}
