// The project's one root, what is left out of it, and which of its paths a pathspec names.
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join, posix, resolve } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { attempt, realPath } from "../../index.ts";
import {
  isProgress,
  lstatOf,
  outerTreeOf,
  REBUILT,
  relativePath,
  removeAll,
  submodulesOf,
  trueName,
} from "../util/files.ts";
import { fieldsOf, fromBytes, records, runGit, toBytes } from "../util/git.ts";
import { splitWords } from "../util/text.ts";

/** The most files that are looked at one by one: all without git, and with it those that differ from the index. */
export const MOST_FILES = 20_000;
/** Pi rewrites these forms of a path before it uses it. */
const REWRITTEN_PATH = /^[@~]|^file:|[^\S ]/;

export const isLookedInto = (folder: string): boolean => !folder.startsWith(".") && !REBUILT.test(folder);

/** The working tree with its submodules or, without git, the loop's folder. Its paths are from the loop's folder. */
export class Project {
  readonly cwd: string;
  readonly root: string;
  /** The working tree and its submodules, as folders from the root that end in a slash. Without git there is none. */
  readonly trees: string[];
  private readonly prefix: string;
  private readonly isPrivate: (path: string) => boolean;

  constructor(ctx: Pi.ExtensionContext, withGit: boolean) {
    this.cwd = realPath(ctx.cwd);
    const tree = withGit ? outerTreeOf(this.cwd) : undefined;
    this.root = tree ?? this.cwd;
    this.trees = tree ? [""] : [];
    for (const folder of this.trees)
      this.trees.push(...submodulesOf(join(this.root, folder)).map((path) => `${folder}${path}/`));
    this.prefix = relativePath(this.root, this.cwd).replace(/.$/, "$&/");
    this.isPrivate = piFiles(this.root, ctx);
  }

  at(path: string): string {
    return resolve(this.cwd, path);
  }

  fromRoot(path: string): string {
    return posix.join(this.prefix, path);
  }

  /** Turns paths from the root, as git prints them, into the project's. What is never a change is left out. */
  counted(listed: string[]): string[] {
    const paths = listed.filter((path) => !path.endsWith("/") && !isProgress(path) && !this.isPrivate(path));
    return paths
      .map(fromBytes)
      .map((path) => (this.prefix ? posix.relative(`/${this.prefix}`, `/${path}`) : path));
  }

  /** The path that `edit` or `write` will write to when it is given this name, if that is certain. */
  pathNamed(name: string): string | undefined {
    const file = trueName(this.at(name));
    const path = relativePath(this.root, file);
    const isElsewhere = /(?:^|\/)(?:\.\.|\.git)(?:\/|$)|:/.test(path);
    const hasOtherNames = (attempt(() => fs.statSync(file).nlink) ?? 0) > 1;
    return REWRITTEN_PATH.test(name) || isElsewhere || hasOtherNames
      ? undefined
      : relativePath(this.cwd, file);
  }

  /** Runs a git command that lists paths in every tree, and gives them from the root. */
  async listing(args: string[], indexOf?: (tree: number) => string): Promise<string[]> {
    const lists = this.trees.map(async (folder, i) => {
      const output = await runGit(args, { cwd: join(this.root, folder), index: indexOf?.(i) });
      return fieldsOf(output).map((path) => toBytes(folder) + path);
    });
    return (await Promise.all(lists)).flat();
  }

  /** All files that git does not ignore or, without git, the first that lie outside hidden and rebuilt folders. */
  async files(): Promise<string[]> {
    if (this.trees.length > 0)
      return this.counted(await this.listing(["ls-files", "-zco", "--exclude-standard"]));
    const [files, folders] = [[] as string[], [""]];
    for (const folder of folders) {
      if (files.length + folders.length > MOST_FILES) break;
      for (const entry of attempt(() => fs.readdirSync(this.at(folder), { withFileTypes: true })) ?? []) {
        if (!entry.isDirectory()) files.push(toBytes(folder + entry.name));
        else if (isLookedInto(entry.name)) folders.push(`${folder}${entry.name}/`);
      }
    }
    return this.counted(files.slice(0, MOST_FILES));
  }

  /** Those of these paths that the value of --protect or --allow names. They need not exist. */
  async matching(paths: string[], pathspecs?: string): Promise<string[]> {
    const inside = pathspecs ? paths.filter((path) => !this.fromRoot(path).startsWith("../")) : [];
    const inBytes = (path: string): string => toBytes(this.fromRoot(path));
    const matched = await matchingPaths(this, inside.map(inBytes), ["--", ...splitWords(pathspecs ?? "")]);
    return inside.filter((path) => matched.has(inBytes(path)));
  }
}

/** Of some paths from the root, those that `git ls-files` selects with these arguments. It needs no repository. */
export async function matchingPaths(
  { root, cwd }: { root: string; cwd: string },
  paths: string[],
  selection: string[],
  config: string[] = [],
): Promise<Set<string>> {
  if (paths.length === 0) return new Set();
  const scratch = fs.mkdtempSync(join(tmpdir(), "pi-loop-"));
  try {
    for (const folder of ["objects", "refs"]) fs.mkdirSync(join(scratch, folder));
    fs.writeFileSync(join(scratch, "HEAD"), "ref: refs/heads/none\n");
    const env = { GIT_DIR: scratch, GIT_WORK_TREE: root };
    const input = records(paths.map((path) => `100644 ${"1".repeat(40)}\t${path}`));
    await runGit(["update-index", "-z", "--index-info"], { cwd: root, env, input });
    const args = [...config, "ls-files", "-z", "--full-name", ...selection];
    return new Set(fieldsOf(await runGit(args, { cwd, env })));
  } finally {
    removeAll(scratch);
  }
}

/**
 * Whether git ignores the loop's whole folder. A rule like `*` leaves the folder itself alone, and may let some of its
 * files in.
 */
export async function isIgnoredFolder({ cwd }: Pi.ExtensionContext): Promise<boolean> {
  const [anyName, check] = [randomUUID(), ["check-ignore", "--no-index", "-z", "--stdin"]];
  const ignored = fieldsOf(await runGit(check, { cwd, input: records([".", anyName]) }).catch(() => ""));
  if (ignored.includes(".") && !fs.existsSync(join(cwd, ".git"))) return true;
  return ignored.includes(anyName) && !(await runGit(["ls-files", "-co", "--exclude-standard"], { cwd }));
}

/**
 * Makes a test for whether a path from `root` is Pi's own: in Pi's folder, which holds keys, or in the folder of the
 * sessions. If the project itself lies in such a folder, only the files that Pi writes count.
 */
export function piFiles(
  root: string,
  { cwd, sessionManager }: Pi.ExtensionContext,
): (path: string) => boolean {
  const own = { agent: /^(?:[^/]+\.json[^/]*$|sessions\b)/, sessions: /^[^/]+\.jsonl(?:$|\.inbox)/ };
  const sessions = sessionManager.getSessionFile() ? sessionManager.getSessionDir() : "";
  const folders = [
    [Pi.getAgentDir(), own.agent],
    [join(Pi.getAgentDir(), "auth.json"), own.agent],
    [sessions, own.sessions],
  ] as const;
  const tests = folders.flatMap(([folder, files]) => {
    if (!fs.existsSync(folder)) return [];
    const from = (path: string): string => relativePath(realPath(path), realPath(folder));
    const [inside, holdsProject] = [toBytes(from(root)), /^[./]*$/.test(from(cwd))];
    const prefix = inside && `${inside}/`;
    return (path: string): boolean =>
      holdsProject
        ? path.startsWith(prefix) && files.test(path.slice(prefix.length))
        : path === inside || path.startsWith(prefix);
  });
  return (path) => tests.some((test) => test(path));
}

const OWN_OUTPUT = [1, 2].flatMap((descriptor) => attempt(() => fs.fstatSync(descriptor)) ?? []);

/** Whether this process writes its output to the file, as with `pi -p … >loop.log`. */
export function isOwnOutput(stat: ReturnType<typeof lstatOf>): boolean {
  if (typeof stat !== "object") return false;
  return OWN_OUTPUT.some((output) => output.ino === stat.ino && output.dev === stat.dev && output.isFile());
}
