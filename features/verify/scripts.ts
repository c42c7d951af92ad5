// Finds the scripts that the check's command runs, by reading the command and never by running it.
import { basename, dirname, resolve } from "node:path";
import { fromJson, isFile, statOf, WINDOWS } from "../../index.ts";
import { SCRIPT_NAME } from "../options/kinds.ts";
import { expandPath, isInside, peek, relativePath } from "../util/files.ts";
import { LONGEST_FILE } from "./lists.ts";

/** The search ends after this many paths, so that no script can hold the loop up. */
const MOST_LOOKUPS = 2000;

const SHELL = /(?:^|\/)(?:ba|da|k|z)?sh$/;
/** Programs that run the script after them. To any other, such as a linter, a script is data. */
const RUNNER =
  /(?:^|\/)(?:(?:ba|da|k|z)?sh|node|tsx|ts-node|deno|bun|python[\d.]*|py|uv|ruby|perl|php|lua|pwsh|powershell|make|bats|pytest|mocha|jest|vitest|rspec)(?:\.exe)?$/;
/** Words that may stand before the name of a program: keywords of the shell, and assignments. */
const BEFORE_PROGRAM = /^(?:[!{]|if|then|elif|else|while|until|do|time|exec|env|command|\w+=[^]*)$/;
const WORD_OR_SEPARATOR = /#.*|(?:"[^"\n]*"|'[^'\n]*'|[^\s"';&|()<>`])+|[\n;&|()`]/g;

export interface Script {
  path: string; // The script's path, from the loop's folder.
  text: string;
  forShell: boolean;
}

/** Splits shell text into its simple commands, each a list of words. Those inside `sh -c "…"` and `"$(…)"` follow. */
function simpleCommands(text: string): string[][] {
  const commands: string[][] = [[]];
  const nested: string[] = [];
  for (const [token] of text.matchAll(WORD_OR_SEPARATOR)) {
    const words = commands.at(-1) ?? [];
    const word = token.replace(/"([^"]*)"|'([^']*)'/g, "$1$2");
    if (/^[\n;&|()`#]/.test(token)) commands.push([]);
    else if (word !== token && (/^-\w*c$/.test(words.at(-1) ?? "") || /\$\(|`/.test(word))) nested.push(word);
    if (!/^[\n;&|()`#]/.test(token) && (words.length > 0 || !BEFORE_PROGRAM.test(word))) words.push(word);
  }
  return [...commands.filter((words) => words.length > 0), ...nested.flatMap(simpleCommands)];
}

/** One bounded search for scripts. */
class ScriptSearch {
  readonly found = new Map<string, Script>();
  private readonly cwd: string;
  private lookups = 0;

  constructor(cwd: string) {
    this.cwd = cwd;
  }

  /** Gives the scripts that the text runs and that are new to this search. Only the user's own text may lead out of the project. */
  read(text: string, from: { user: boolean; folder?: string }): Script[] {
    const known = this.found.size;
    const folders = new Set([this.cwd, from.folder ?? this.cwd]);
    const locate = (word: string, wanted: (path: string) => unknown): string | undefined =>
      this.locate(word, folders, (path) => (from.user || isInside(this.cwd, path)) && wanted(path));
    for (const words of simpleCommands(text)) {
      const sources = SHELL.test(words[0] ?? "") || words[0] === "." || words[0] === "source";
      let awaitsScript = true;
      for (const [i, word] of words.entries()) {
        const entersFolder = /^(?:cd|pushd|-C)$/.test(words[i - 1] ?? "");
        const folder = entersFolder && locate(word, (path) => statOf(path)?.isDirectory());
        if (folder) folders.add(folder);
        // A program such as `timeout` runs an executable that follows it.
        const mayRun = !word.startsWith("-") && (awaitsScript || word.includes("/"));
        const path = mayRun && !RUNNER.test(word) && locate(word, isFile);
        const runs = path && (awaitsScript || (statOf(path)?.mode ?? 0) & 0o100);
        if (runs && this.add(path, sources && awaitsScript)) awaitsScript = false;
        else if (RUNNER.test(word)) awaitsScript = true;
        else if (i === 0 || word === "-m") awaitsScript = i === 0 && sources;
      }
    }
    return [...this.found.values()].slice(known);
  }

  /**
   * Finds the files that a word may name. A variable at its start, as in `$PWD/check.sh`, is taken for one of the
   * folders.
   */
  private locate(word: string, folders: Set<string>, wanted: (path: string) => unknown): string | undefined {
    for (const folder of folders) {
      if (this.lookups++ >= MOST_LOOKUPS) return undefined;
      const path = expandPath(folder, word.replace(/^@|^\$.*?[\w)}]\/(?!.*\))/, ""));
      if (wanted(path)) return path;
    }
    return undefined;
  }

  /** Adds a file if it is a script, and returns whether it is. One that a shell is told to read is, whatever its name. */
  private add(path: string, isReadByShell: boolean): boolean {
    if (this.found.has(path)) return true;
    const text = peek(path, "start", LONGEST_FILE).toString();
    const forShell =
      isReadByShell || /^\ufeff?#!.*\b(?:ba|da|k|z)?sh\b/.test(text) || /\.(?:ba|z)?sh$/.test(path);
    if (text.includes("\0") || !(forShell || text.startsWith("#!") || SCRIPT_NAME.test(path))) return false;
    this.found.set(path, { path: relativePath(this.cwd, path), text, forShell });
    return true;
  }
}

/** The scripts that the user's command itself runs. */
export function namedScripts(command: string, cwd: string): Script[] {
  return new ScriptSearch(cwd).read(command, { user: true });
}

function readManifest(cwd: string, name: string): string {
  return isInside(cwd, name) ? peek(resolve(cwd, name), "start", LONGEST_FILE).toString() : "";
}

/** The scripts of a package.json that these words name, with their hooks. A manifest of any other shape has none. */
function packageScripts(manifest: string, words: Set<string>): string[] {
  const { scripts } = (fromJson(manifest.trim()) ?? {}) as { scripts?: object };
  const isNamed = (name: string): boolean => words.has(name) || words.has(name.replace(/^(?:pre|post)/, ""));
  return Object.entries(scripts ?? {}).flatMap(([name, text]) =>
    typeof text === "string" && isNamed(name) ? text : [],
  );
}

/** Programs that find the commands to run in a manifest. In a `workspace`, that may be the manifest of any package. */
const LAUNCHERS = [
  { names: ["make"], manifest: "Makefile", workspace: false, commands: (manifest: string) => [manifest] },
  {
    names: ["npm", "yarn", "pnpm", "bun", "turbo", "nx", "lerna", "--run"],
    manifest: "package.json",
    workspace: true,
    commands: packageScripts,
  },
];

/**
 * All that the check runs through: its scripts, and the text of the command, of the shell scripts and of what launchers
 * run. Behind the command itself only shell scripts count, since any other is the work. `files` are the project's.
 */
export function traceCheck(
  command: string,
  cwd: string,
  files: string[] = [],
): { scripts: Script[]; text: string } {
  const [search, scripts] = [new ScriptSearch(cwd), [] as Script[]];
  const launchers = LAUNCHERS.map(({ manifest, workspace, ...launcher }) => {
    const others = workspace ? files.filter((path) => basename(path) === manifest) : [];
    const paths = [...new Set([manifest, ...others])].slice(0, MOST_LOOKUPS);
    return {
      ...launcher,
      manifests: paths.map((path) => ({
        text: readManifest(cwd, path),
        folder: dirname(resolve(cwd, path)),
      })),
    };
  });
  // A map goes on to the entries that are added while it is read, and takes each text of a folder once.
  const texts = new Map([[command, { text: command, folder: cwd }]]);
  const add = (text: string, folder: string): unknown => texts.set(`${folder}\0${text}`, { text, folder });
  for (const [key, { text, folder }] of texts) {
    const user = key === command;
    for (const script of search.read(text, { user, folder })) {
      if (user || script.forShell) scripts.push(script);
      if (script.forShell) add(script.text, dirname(resolve(cwd, script.path)));
    }
    const words = new Set(text.split(/[^\w:-]+/));
    for (const { names, manifests, commands } of launchers) {
      if (!names.some((name) => words.has(name))) continue;
      for (const manifest of manifests)
        for (const line of commands(manifest.text, words)) add(line, manifest.folder);
    }
  }
  return { scripts, text: [...new Set(texts.values().map(({ text }) => text))].join("\n") };
}

/** A shell misreads a script with CRLF line ends or a byte-order mark, and may even exit 0 on it. */
export function misreadScript(command: string, cwd: string): string | undefined {
  for (const { path, text, forShell } of WINDOWS ? [] : namedScripts(command, cwd)) {
    if (forShell && text.includes("\r\n")) return `${path} has CRLF line ends and needs LF`;
    if (forShell && text.startsWith("\ufeff")) return `${path} starts with a byte-order mark and needs none`;
  }
  return undefined;
}
