// The Markdown files that a goal stands on, and their boxes.
import { basename, dirname } from "node:path";
import * as Tui from "@earendil-works/pi-tui";
import { isFile, joinTruthy, oneLine, type State, statOf } from "../../index.ts";
import { expandPath, isInside, isSamePath, peek, relativePath } from "../util/files.ts";
import { QUOTED } from "../util/text.ts";

/** Bytes that are read of a file, names that are tried in it, and characters of the longest name. */
export const LONGEST_FILE = 262_144;
const MOST_MENTIONS = 200;
const LONGEST_PATH = 200;

export interface Specification {
  name: string;
  text: string;
  fault?: string; // Why the text is not the whole file.
}

/** `--file`, and the Markdown files that the goal names. */
function namedLists({ goal, options }: State, cwd: string): string[] {
  return [...new Set([expandPath(cwd, options.file ?? ""), ...markdownFiles(goal, [cwd])].filter(isFile))];
}

/** The named lists, and the project's files that those name in turn. */
export function specifications(state: State, cwd: string): Specification[] {
  const named = namedLists(state, cwd);
  const mentioned = named
    .flatMap((path) => markdownFiles(readList(path).text, [dirname(path), cwd]))
    .filter((path) => isInside(cwd, path));
  return [...new Set([...named, ...mentioned])].map((path) => ({
    name: relativePath(cwd, path),
    ...readList(path),
  }));
}

export function readList(path: string): Pick<Specification, "text" | "fault"> {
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

/** A sign or a tick in brackets at the start of a text, and no link. */
const BOX = /^[*_]{0,3}(\[(?:([xX✓✔✅]\ufe0f?)|[^\]\p{L}\p{N}\n]| {0,3})\](?![([]).*)/u;
/**
 * Stands in for "[" while the text is lexed. The lexer takes quadratic time over the boxes that it recognises, and
 * recognises only some, so it is shown none.
 */
const HIDDEN_BRACKET = "\ue000";
const BULLET = /^\s*(?:[-*+]|\d+[.)])\s+/;
const WORK_LIST_NAME = /(?<![a-z])(?:to.?do|plan(?:ning)?|task|backlog|prd|goal)(?:s|list)?(?![a-z])/;

export interface Boxes {
  open: string[]; // The lines of the open boxes. Only a tick closes a box: one with another sign, such as `[/]`, is at most begun.
  ticked: number;
}

/** The texts at whose start a box may stand: list items, headings and the cells of tables. */
function boxPlaces(tokens: Tui.Token[]): string[] {
  return (
    tokens as (Tui.Tokens.List | Tui.Tokens.Blockquote | Tui.Tokens.Heading | Tui.Tokens.Table)[]
  ).flatMap((token) => {
    if (token.type === "list")
      return token.items.flatMap((item) => [item.raw.replace(BULLET, ""), ...boxPlaces(item.tokens)]);
    if (token.type === "blockquote") return boxPlaces(token.tokens);
    if (token.type === "heading") return token.text;
    if (token.type !== "table") return [];
    // A box that is alone in its cell is about its row.
    return token.rows.flatMap((row) => {
      const cells = row.map(({ text }) => text.replace(BULLET, ""));
      return cells.map((cell) =>
        /^..\]$/u.test(cell) ? joinTruthy(" ", cell, ...cells.filter((other) => other !== cell)) : cell,
      );
    });
  });
}

/**
 * Counts the boxes in a Markdown text. Returns nothing if it is nested too deeply for the lexer. Inline markup is not
 * lexed, which would take long.
 */
export function boxesIn(text: string): Boxes | undefined {
  try {
    const markdown = new Tui.Marked();
    const tokens = new markdown.Lexer().blockTokens(
      text.replace(/\r\n?/g, "\n").replaceAll("[", HIDDEN_BRACKET),
      [],
    );
    const boxes = boxPlaces(tokens).flatMap((place) => {
      const [, line, tick] = BOX.exec(place.replaceAll(HIDDEN_BRACKET, "[")) ?? [];
      return line ? { line, tick } : [];
    });
    const open = boxes.flatMap(({ line, tick }) => (tick ? [] : oneLine(line, QUOTED)));
    return { open, ticked: boxes.length - open.length };
  } catch {
    return undefined;
  }
}

/** Whether a file's boxes are work that has to be done. A README's roadmap and a standing checklist are not. */
export function isWorkList({ options, boxes }: State, cwd: string, name: string): boolean {
  const words = basename(name)
    .replace(/(?<=[a-z])(?=[A-Z])/g, " ")
    .toLowerCase();
  const isSpecification = options.file && isSamePath(expandPath(cwd, options.file), expandPath(cwd, name));
  return Boolean(isSpecification || boxes[name]?.wasTicked || WORK_LIST_NAME.test(words));
}

type ListRecord = State["boxes"][string];

/**
 * The record of a list that has changed. A change of the user's is applied to the counts of the start too, so that
 * only the model's changes differ from those.
 */
export function listRecord(
  known: ListRecord | undefined,
  content: string,
  path: string,
  byModel: boolean,
): ListRecord {
  const { open = [], ticked = 0 } = boxesIn(readList(path).text) ?? {};
  const now = { all: open.length + ticked, ticked };
  if (!known) return { content, start: now, now, wasTicked: false };
  const { start, wasTicked } = known;
  if (byModel) return { content, start, now, wasTicked: wasTicked || ticked > known.now.ticked };
  // A take-back comes as such a change too, and has to leave no difference.
  const [removed, gained] = [start.all - known.now.all, Math.max(0, known.now.ticked - start.ticked)];
  const all = removed > 0 ? Math.min(start.all, now.all + removed) : now.all;
  return {
    content,
    start: { all, ticked: Math.max(ticked - gained, Math.min(start.ticked, ticked)) },
    now,
    wasTicked,
  };
}
