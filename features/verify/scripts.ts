// The scripts that the check's command names.
import * as fs from "node:fs";
import { relative } from "node:path";
import { isFile, statOf } from "../../index.ts";
import { SCRIPT_NAME } from "../command/kinds.ts";
import { expandPath, peek } from "../files.ts";
import { splitWords } from "../text.ts";
import { LONGEST_FILE } from "./lists.ts";

const SHELL_NAME = /(?:^|\/)(?:(?:ba|da|k|z)?sh|source|\.)$/;

/**
 * The scripts that a command names, however it starts them: each of its words is tried as a path, from
 * the project and from every folder that it names. What is neither called nor written like a script is data.
 */
export function namedScripts(
  command: string,
  cwd: string,
): { path: string; text: string; forShell: boolean }[] {
  const pieces = splitWords(command).flatMap((word) => [word, ...word.split(/[\s;&|()<>=`"']+/)]);
  const words = pieces.filter((word, i) => word && !word.startsWith("-") && word !== pieces[i - 1]);
  const paths = (word: string, from: string): string[] =>
    /^[^*]*\*[^*]*$/.test(word)
      ? fs.globSync(word, { cwd: from })
      : [word, word.replace(/^(?:\$\S*?)?\//, "")];
  const folders = new Set([cwd]);
  const scripts = new Map<string, { text: string; forShell: boolean }>();
  for (const [i, word] of words.entries()) {
    const candidates = [...folders].flatMap((from) =>
      paths(word, from).map((path) => expandPath(from, path)),
    );
    for (const path of candidates) {
      if (statOf(path)?.isDirectory()) folders.add(path);
      if (!isFile(path) || scripts.get(path)?.forShell) continue;
      const text = peek(path, "start", LONGEST_FILE).toString();
      const forShell =
        /^\ufeff?#!.*\b(?:ba|da|k|z)?sh\b/.test(text) ||
        /\.(?:ba|z)?sh$/.test(path) ||
        SHELL_NAME.test(words[i - 1] ?? "");
      if (!text.includes("\0") && (forShell || text.startsWith("#!") || SCRIPT_NAME.test(path)))
        scripts.set(path, { text, forShell });
    }
  }
  return [...scripts].map(([path, script]) => ({ path: relative(cwd, path), ...script }));
}

/** A shell misreads a script with CRLF line ends or a byte-order mark, and may even exit 0 on it. */
export function misreadScript(command: string, cwd: string): string | undefined {
  for (const { path, text, forShell } of process.platform === "win32" ? [] : namedScripts(command, cwd)) {
    if (forShell && text.includes("\r\n")) return `${path} has CRLF line ends and needs LF`;
    if (forShell && text.startsWith("\ufeff")) return `${path} starts with a byte-order mark and needs none`;
  }
  return undefined;
}
