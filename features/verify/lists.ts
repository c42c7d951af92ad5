// Reads a Markdown list: the files that it names, and its boxes.
import * as Tui from "@earendil-works/pi-tui";
import { isFile, joinTruthy, oneLine, type State, statOf } from "../../index.ts";
import { expandPath, isSamePath, peek } from "../util/files.ts";
import { QUOTED } from "../util/text.ts";

/** Bytes that are read of a file, names that are tried in it, and characters of the longest name. */
export const LONGEST_FILE = 262_144;
const MOST_MENTIONS = 5000;
const LONGEST_PATH = 200;

/** A list's text, and why that is not the whole file, if it is not. */
export function readList(path: string): { text: string; fault?: string } {
  const [bytes, size] = [peek(path, "start", LONGEST_FILE), statOf(path)?.size ?? 0];
  if (bytes.includes(0))
    return { text: "", fault: "it is not UTF-8 text, and may have been saved as UTF-16" };
  const text = new TextDecoder().decode(bytes);
  if (size > LONGEST_FILE) return { text, fault: `it is too long, at over ${LONGEST_FILE / 1024} KiB` };
  return bytes.length < size ? { text, fault: "it cannot be opened" } : { text };
}

/** The Markdown files that a text names. */
export interface Mentions {
  files: string[];
  hasDeadNames: boolean; // Some name leads to no file.
  isCut: boolean; // There are more names than are tried.
}

export function markdownFiles(text: string, folders: string[]): Mentions {
  const ends = [...text.matchAll(/\.(?:md|markdown)(?![a-z\d]|\.[a-z])/gi)];
  const files = ends.slice(0, MOST_MENTIONS).flatMap(({ 0: suffix, index }) => {
    const paths = namesEndingAt(text, index).flatMap((name) =>
      folders.map((folder) => expandPath(folder, name + suffix)),
    );
    return paths.find(isFile) ?? [];
  });
  return { files, hasDeadNames: files.length < ends.length, isCut: ends.length > MOST_MENTIONS };
}

/**
 * The names that may end at a place in a text, longest first. Many scripts set no space around a name, and a name may
 * hold spaces, so only the files can tell where it begins.
 */
function namesEndingAt(text: string, end: number): IteratorObject<string> {
  const before =
    text
      .slice(Math.max(0, end - LONGEST_PATH), end)
      .split("\n")
      .at(-1) ?? "";
  return before.matchAll(/(?<![\w./\\-])\S|(?<![/\\])[^\s!-~]/gu).map(({ index }) => before.slice(index));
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
  ticked: string[]; // The lines of the others.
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
      // In a table, brackets with nothing between them are an empty array.
      const cells = row.map(({ text }) => text.replace(BULLET, "").replace(`${HIDDEN_BRACKET}]`, ""));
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
    const lines = (ticked: boolean): string[] =>
      boxes.flatMap(({ line, tick }) => (Boolean(tick) === ticked ? oneLine(line, QUOTED) : []));
    return { open: lines(false), ticked: lines(true) };
  } catch {
    return undefined;
  }
}

/** Whether a file's boxes are work that has to be done. A README's roadmap and a standing checklist are not. */
export function isWorkList({ options, boxes }: State, cwd: string, name: string): boolean {
  const words = name.replace(/(?<=[a-z])(?=[A-Z])/g, " ").toLowerCase();
  const isSpecification = options.file && isSamePath(expandPath(cwd, options.file), expandPath(cwd, name));
  return Boolean(isSpecification || boxes[name]?.wasTicked || WORK_LIST_NAME.test(words));
}
