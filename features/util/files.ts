// Reading files that may be missing, huge or not files at all.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { homedir } from "node:os";
import { basename, dirname, join, relative, resolve, sep } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { attempt, fromJson, realPath, statOf } from "../../index.ts";

export const PROGRESS_FILE = "PROGRESS.md";
/** A file that is being restored has this name until it is whole. */
export const HALF_WRITTEN = ".pi-loop-restoring";
/** The names of folders that a tool makes again, and in which nobody keeps files of their own. */
export const REBUILT = /^(?:node_modules|__pycache__)$/;
/** A file this new may be written again within one tick of a coarse clock, so its times prove nothing. */
export const RACY_MS = 2000;
/** Work on many files lets Pi's other work in after so many. */
export const FILES_PER_TICK = 2000;

/** The model's progress file is never a change, wherever it keeps it. */
export function isProgress(path: string): boolean {
  return path.endsWith(PROGRESS_FILE) && basename(path) === PROGRESS_FILE;
}

export function expandPath(cwd: string, path: string): string {
  return resolve(cwd, path.replace(/^~(?=[/\\])/, homedir));
}

/** Paths in the state and in messages have forward slashes on every platform. */
export const withSlashes = (path: string): string => path.replaceAll(sep, "/");
export const relativePath = (from: string, to: string): string => withSlashes(relative(from, to));

export function namesIn(folder: fs.PathLike): string[] {
  return attempt(() => fs.readdirSync(folder, "latin1")) ?? [];
}

export function lstatOf(path: fs.PathLike): fs.Stats | "unreadable" | undefined {
  try {
    return fs.lstatSync(path, { throwIfNoEntry: false });
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "ENOTDIR" ? undefined : "unreadable";
  }
}

export const isRacy = (stat: fs.Stats, now: number): boolean => stat.ctimeMs > now - RACY_MS;

export function isUntouched(a: fs.Stats, b: fs.Stats): boolean {
  return (
    a.ctimeMs === b.ctimeMs &&
    a.mtimeMs === b.mtimeMs &&
    a.size === b.size &&
    a.ino === b.ino &&
    a.mode === b.mode
  );
}

/** The real path of a file that need not exist yet. */
export function trueName(path: string): string {
  return statOf(path) || dirname(path) === path
    ? realPath(path)
    : join(trueName(dirname(path)), basename(path));
}

export const isSamePath = (one: string, other: string): boolean => trueName(one) === trueName(other);

export const isBelow = (folder: string, path: string): boolean =>
  join(path, sep).startsWith(join(folder, sep));

/** The root of the working tree that a folder is in. */
export function workingTreeOf(folder: string): string | undefined {
  if (fs.existsSync(join(folder, ".git"))) return folder;
  return dirname(folder) === folder ? undefined : workingTreeOf(dirname(folder));
}

/** The paths of a working tree's submodules that are checked out. */
export function submodulesOf(tree: string): string[] {
  const modules = peek(join(tree, ".gitmodules"), "start", Infinity).toString();
  const paths = Array.from(modules.matchAll(/^\s*path\s*=\s*"?(.*?)"?\s*$/gm), ([, path = ""]) => path);
  return paths.filter((path) => !/^[./]*$|\.\.\//.test(path) && fs.existsSync(join(tree, path, ".git")));
}

/** The root of the working tree that a folder is in, where a submodule belongs to the tree around it. */
export function outerTreeOf(folder: string): string | undefined {
  const tree = workingTreeOf(folder);
  const outer = tree && workingTreeOf(dirname(tree));
  if (!tree || !outer || outer === tree) return tree;
  return submodulesOf(outer).includes(relativePath(outer, tree)) ? outerTreeOf(outer) : tree;
}

/** Whether a path is in the project once its links are followed: in the working tree or, without git, in `cwd`. */
export function isInside(cwd: string, path: string): boolean {
  const root = outerTreeOf(realPath(cwd)) ?? realPath(cwd);
  return isBelow(root, trueName(resolve(cwd, path)));
}

/** Up to `bytes` from one end of a regular file; nothing if it cannot be read. */
export function peek(path: string, end: "start" | "end", bytes: number): Buffer {
  const stat = statOf(path);
  const content = Buffer.alloc(stat?.isFile() ? Math.min(bytes, stat.size) : 0);
  if (!stat || content.length === 0) return content;
  let file: number | undefined;
  try {
    file = fs.openSync(path, "r");
    return content.subarray(
      0,
      fs.readSync(file, content, { position: end === "start" ? 0 : stat.size - content.length }),
    );
  } catch {
    return Buffer.alloc(0);
  } finally {
    if (file !== undefined) fs.closeSync(file);
  }
}

/** Reads a JSON file that the loop itself has written. Returns undefined if it is missing or damaged. */
export function readJson<Content>(path: string): Content | undefined {
  return fromJson(peek(path, "start", Infinity).toString()) as Content | undefined;
}

/** Writes a JSON file by way of a draft, so that a crash leaves the old content or the new. */
export function writeJson(path: string, content: unknown, { flush = false } = {}): void {
  fs.writeFileSync(`${path}.new`, JSON.stringify(content), { flush });
  fs.renameSync(`${path}.new`, path);
}

export const removeAll = (path: string): void => fs.rmSync(path, { recursive: true, force: true });

/** A path outside the project for what the loop keeps of it. Two projects may use one session id. */
export function privateFile({ sessionManager, cwd }: Pi.ExtensionContext): string {
  const name = `${sessionManager.getSessionId()}-${hash("sha1", cwd).slice(0, 8)}`;
  return join(Pi.getAgentDir(), "sessions", "pi-loop-files", name);
}
