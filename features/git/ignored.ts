// What stays out of every snapshot: what git ignored as the round began, and what cannot be saved.
import * as fs from "node:fs";
import { homedir } from "node:os";
import { basename, join, posix, resolve } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import type { State } from "../../index.ts";
import { piFiles } from "../changes/project.ts";
import { HALF_WRITTEN, lstatOf, namesIn, peek, REBUILT, workingTreeOf } from "../util/files.ts";
import { fieldsOf, fromBytes } from "../util/git.ts";
import { UNCOVERED } from "./entries.ts";
import { Repository } from "./repository.ts";

/** Bytes of the largest untracked file that is saved. */
export const LARGEST_UNTRACKED = 50_000_000;

/** What is recorded as a round begins and then stays fixed, whatever the round does to .gitignore or to git. */
export interface Origin {
  since: number;
  head: string;
  rules: string;
  inodes: number[]; // The inodes of the files in the round's first snapshot.
  branch?: string; // The branch that was checked out. This and `ignored` are missing in a round that an older release began.
  ignored?: Identity[]; // The ignored files, and the ignored folders with a slash at the end.
  within?: Identity[]; // The first few hundred paths inside those folders.
  deletedBy?: Record<string, "round" | "user">; // For each path of those two lists that has gone, who deleted it.
  brought?: Record<string, string>; // The blob of each path that the user's moves of HEAD have brought since.
}

export type Identity = [path: string, inode?: number, modified?: number];

/** The most paths inside ignored folders that are looked at. */
const MOST_WITHIN = 500;

export function identityOf(repository: Repository, path: string): Identity {
  const stat = lstatOf(repository.at(path));
  return typeof stat === "object" ? [path, stat.ino, stat.mtimeMs] : [path];
}

/**
 * Records the origin of a round that begins now. What was ignored as the loop was turned on stays ignored: those rules
 * come last, and so win.
 */
export async function originNow(repository: Repository, since: number, rulesAtStart = ""): Promise<Origin> {
  const [head, branch, now] = await Promise.all([
    repository.commitOf("HEAD"),
    repository.line(["branch", "--show-current"]),
    ignoreRules(repository),
  ]);
  const rules = now === rulesAtStart ? now : now + rulesAtStart;
  return { since, head, branch, rules, ...(await ignoredNow(repository, rules)), inodes: [] };
}

/** The untracked paths that these rules ignore. */
function ignoredBy(repository: Repository, rules: string, ...selection: string[]): Promise<string[]> {
  return repository.withScratch(async (file) => {
    fs.writeFileSync(file, rules, "latin1");
    return fieldsOf(await repository.run(["ls-files", "-zoi", "-X", file, ...selection]));
  });
}

/** Filters absolute paths down to those that git ignores, or did as the loop was turned on. */
export async function ignoredSinceStart(
  ctx: Pi.ExtensionContext,
  { ignoredAtStart }: State,
  paths: string[],
): Promise<string[]> {
  if (paths.length === 0 || !workingTreeOf(ctx.cwd)) return [];
  const repository = await Repository.open(ctx);
  const rules = (await ignoreRules(repository)) + (ignoredAtStart ?? "");
  const ignored = await ignoredBy(repository, rules, "--", ...paths.map((path) => `:(literal)${path}`));
  return ignored.map((path) => join(repository.root, fromBytes(path)));
}

export async function ignoredNow(
  repository: Repository,
  rules: string,
): Promise<{ ignored: Identity[]; within: Identity[] }> {
  const ignored = await ignoredBy(repository, rules, "--directory");
  const [folders, within] = [ignored.filter((path) => path.endsWith("/")), [] as string[]];
  const isPrivate = piFiles(repository.root, repository.ctx);
  for (const folder of folders) {
    if (REBUILT.test(posix.basename(folder)) || isPrivate(folder)) continue;
    for (const name of namesIn(repository.at(folder)).slice(0, MOST_WITHIN - within.length)) {
      const stat = lstatOf(repository.at(folder + name));
      const path = folder + name + (typeof stat === "object" && stat.isDirectory() ? "/" : "");
      if (path.endsWith("/") && name !== ".git") folders.push(path);
      within.push(path);
    }
  }
  const identities = (paths: string[]): Identity[] => paths.map((path) => identityOf(repository, path));
  return { ignored: identities(ignored), within: identities(within) };
}

/** Every rule that git ignores files by, in one list, the strongest last. */
export async function ignoreRules(repository: Repository): Promise<string> {
  const usual = join(process.env.XDG_CONFIG_HOME || join(homedir(), ".config"), "git/ignore");
  const lists = ["-x", "!.gitignore", "--", ":(glob)**/.gitignore"];
  const [global, local, listing] = await Promise.all([
    repository.line(["config", "--path", "--default", usual, "core.excludesFile"]),
    repository.line(["rev-parse", "--git-path", "info/exclude"]),
    repository.run(["ls-files", "-zco", "--exclude-standard", ...lists]),
  ]);
  const read = (path: string): string =>
    peek(resolve(repository.root, fromBytes(path)), "start", LARGEST_UNTRACKED).toString("latin1");
  const outer = [global, local].flatMap((path) => rulesFromRoot("", read(path)));
  const nested = nestedRules(fieldsOf(listing).map((path) => [path, read(path)]));
  return [...outer, ...nested, HALF_WRITTEN, ""].join("\n");
}

export function nestedRules(lists: [path: string, text: string][]): string[] {
  const outerFirst = lists.toSorted(([a], [b]) => a.length - b.length);
  return outerFirst.flatMap(([path, text]) => rulesFromRoot(path.slice(0, -".gitignore".length), text));
}

/** The lines of a folder's .gitignore, rewritten to mean the same from the root. */
function rulesFromRoot(folder: string, text: string): string[] {
  const prefix = folder.replace(/[\\*?[]/g, "\\$&").replaceAll("\n", "?");
  const lines = text.replace(/^\xef\xbb\xbf/, "").split(/\r?\n/);
  return lines.flatMap((line) => {
    const [, not = "", pattern = ""] = /^(!?)([^]*)/.exec(line) ?? [];
    if (!/[^ /]/.test(pattern) || line.startsWith("#")) return [];
    const anchored = /\/ *[^ ]/.test(pattern);
    return `${not}/${prefix}${anchored ? pattern.replace(/^\//, "") : `**/${pattern}`}`;
  });
}

/** The ignored files and folders that are no longer where they were as the round began. */
export function movedIgnored(repository: Repository, { ignored = [] }: Origin): string[] {
  return ignored.flatMap(([path, inode]) => (inodeOf(repository.at(path)) === inode ? [] : path));
}

/**
 * Whether a file may have left a folder, or one below it, since a time. Folders of installed packages are skipped, as
 * nobody keeps their own files there.
 */
export function mayHaveLost(folder: string, since: number): boolean {
  if (REBUILT.test(basename(folder))) return false;
  try {
    if (fs.lstatSync(folder).mtimeMs > since) return true;
    const children = fs.readdirSync(folder, { withFileTypes: true });
    return children.some((child) => child.isDirectory() && mayHaveLost(join(folder, child.name), since));
  } catch {
    return true;
  }
}

export function whyUncovered(
  path: fs.PathLike,
  stat: fs.Stats,
  isTracked: () => boolean,
): string | undefined {
  if (stat.isSymbolicLink()) return undefined;
  if (!stat.isFile()) return UNCOVERED.unreadable;
  if (stat.size > LARGEST_UNTRACKED && !isTracked()) return UNCOVERED.large;
  try {
    fs.accessSync(path, fs.constants.R_OK);
    return undefined;
  } catch {
    return UNCOVERED.unreadable;
  }
}

const inodeOf = (path: fs.PathLike): number | undefined =>
  (lstatOf(path) as Partial<fs.Stats> | undefined)?.ino;
