// Finds what has changed in the project without checkpoints, and without git if need be. It writes nothing, not even to git.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { setImmediate as nextTick } from "node:timers/promises";
import * as Pi from "@earendil-works/pi-coding-agent";
import { realPath } from "../../index.ts";
import { peek, PROGRESS_FILE, workingTreeOf } from "../util/files.ts";
import { fieldsOf, fromBytes, toBytes } from "./entries.ts";
import { isOwnOutput, lstatOf, piFiles, REBUILT } from "./ignored.ts";
import { runGit } from "./repository.ts";
import { FILES_PER_TICK } from "./scan.ts";

/** The most files that are looked at one by one: all without git, and with it those that differ from HEAD. */
const MOST_STAMPS = 20_000;
/** The most bytes that are read of one file, and of all files together. */
const HASHED_BYTES = { each: 262_144, all: 200_000_000 };

/**
 * A file's size and times, and a hash of its content that is valid while they stay. For a large file, size and times
 * stand in for the hash. For a missing file, both are empty.
 */
export interface Stamp {
  stamp: string;
  content: string;
}
type Stamps = Map<string, Stamp>;

/** The loop's folder at one moment. With git, a file that has no stamp was as in `head`. */
export interface FileMark {
  head?: string; // Empty before the first commit.
  stamps: Stamps;
}

export interface ChangedFile {
  path: string;
  deleted: boolean;
  untracked: boolean;
}

const isLookedInto = (folder: string): boolean => !folder.startsWith(".") && !REBUILT.test(folder);

/** Leaves out the progress file and Pi's own files, and decodes the names. */
function counted(ctx: Pi.ExtensionContext, paths: Iterable<string>): string[] {
  const isPrivate = piFiles(ctx.cwd, ctx);
  return [...paths].filter((path) => path !== PROGRESS_FILE && !isPrivate(path)).map(fromBytes);
}

/** All files of the project that git does not ignore. */
export async function projectFiles(ctx: Pi.ExtensionContext): Promise<string[]> {
  const listing = await runGit(["ls-files", "-z", "-co", "--exclude-standard"], ctx).catch(() => "");
  return counted(ctx, listing ? fieldsOf(listing) : walk(ctx.cwd));
}

/** HEAD, and the paths that differ from it. Nothing if git sees no file in the loop's folder. */
export async function gitStatus(
  ctx: Pi.ExtensionContext,
): Promise<{ head: string; changed: string[]; untracked: string[] } | undefined> {
  if (!workingTreeOf(realPath(ctx.cwd))) return undefined;
  const [place, status] = await Promise.all([
    runGit(["rev-parse", "--show-prefix", "--revs-only", "HEAD"], ctx),
    runGit(
      ["status", "--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules=all", "--", "."],
      ctx,
    ),
  ]).catch(() => []);
  if (place === undefined || status === undefined) return undefined;
  const [prefix = "", head = ""] = place.split("\n");
  if (!status && !(head && (await runGit(["ls-tree", "--name-only", head], ctx)))) return undefined;
  const [changed, untracked] = [[] as string[], [] as string[]];
  for (const line of fieldsOf(status))
    (line.startsWith("??") ? untracked : changed).push(line.slice(3 + prefix.length));
  if (untracked.length <= MOST_STAMPS) return { head, changed, untracked };
  return {
    head,
    changed,
    untracked: untracked.filter((path) => path.split("/").slice(0, -1).every(isLookedInto)),
  };
}

/**
 * Records the state of the loop's folder. Returns nothing if too many files differ from HEAD. An `earlier` mark spares
 * reading unchanged files again.
 */
export async function markFiles(ctx: Pi.ExtensionContext, earlier?: FileMark): Promise<FileMark | undefined> {
  const status = await gitStatus(ctx);
  const paths = status ? [...status.changed, ...status.untracked] : walk(ctx.cwd).slice(0, MOST_STAMPS);
  if (paths.length > MOST_STAMPS) return undefined;
  return { head: status?.head, stamps: await stampsOf(ctx.cwd, counted(ctx, paths), earlier?.stamps) };
}

export async function changedSince(
  ctx: Pi.ExtensionContext,
  { head, stamps }: FileMark,
): Promise<ChangedFile[]> {
  const status = head === undefined ? undefined : await gitStatus(ctx);
  const committed = status?.head && status.head !== head ? await committedSince(ctx, head, status.head) : [];
  const listed = status
    ? [...status.changed, ...status.untracked, ...committed]
    : walk(ctx.cwd).slice(0, MOST_STAMPS);
  const now = await stampsOf(ctx.cwd, [...stamps.keys()], stamps);
  const untracked = new Set(status?.untracked.map(fromBytes));
  return [...new Set([...stamps.keys(), ...counted(ctx, listed)])].flatMap((path) => {
    if (stamps.has(path) && stamps.get(path)?.content === now.get(path)?.content) return [];
    const stat = lstatOf(join(ctx.cwd, path));
    if (typeof stat === "object" && (stat.isDirectory() || isOwnOutput(stat))) return [];
    return { path, deleted: !stat, untracked: untracked.has(path) };
  });
}

/** HEAD, the paths that commits have changed since it was `earlier`, and whether they have left no change uncommitted. */
export async function commitsSince(
  ctx: Pi.ExtensionContext,
  earlier: string | null,
): Promise<{ head: string; paths: string[]; isAll: boolean }> {
  const { head = "", changed = [] } = (await gitStatus(ctx)) ?? {};
  const moved = head && earlier !== null && head !== earlier;
  const paths = moved ? await committedSince(ctx, earlier, head).catch(() => []) : [];
  return { head, paths: paths.map(fromBytes), isAll: paths.length > 0 && changed.length === 0 };
}

async function committedSince(
  ctx: Pi.ExtensionContext,
  from: string | undefined,
  to: string,
): Promise<string[]> {
  const args = from
    ? ["diff-tree", "--relative", "--no-renames", "-r", "-z", "--name-only", from, to]
    : ["ls-tree", "-rz", "--name-only", to];
  return fieldsOf(await runGit(args, ctx));
}

async function stampsOf(cwd: string, paths: string[], known?: Stamps): Promise<Stamps> {
  const stamps: Stamps = new Map();
  let left = HASHED_BYTES.all;
  for (const [i, path] of paths.entries()) {
    if (i % FILES_PER_TICK === 0) await nextTick();
    const stat = lstatOf(join(cwd, path));
    const stamp = typeof stat === "object" ? `${stat.size} ${stat.mtimeMs} ${stat.ctimeMs}` : "";
    const before = known?.get(path);
    if (before?.stamp === stamp) stamps.set(path, before);
    else {
      const isRead =
        typeof stat === "object" &&
        stat.isFile() &&
        stat.size <= HASHED_BYTES.each &&
        (left -= stat.size) > 0;
      stamps.set(path, {
        stamp,
        content: isRead ? hash("sha1", peek(join(cwd, path), "start", stat.size)) + stat.mode : stamp,
      });
    }
  }
  return stamps;
}

function walk(cwd: string): string[] {
  const [files, folders] = [[] as string[], [""]];
  for (const folder of folders) {
    if (files.length + folders.length > MOST_STAMPS) break;
    try {
      for (const entry of fs.readdirSync(join(cwd, folder), { withFileTypes: true })) {
        if (!entry.isDirectory()) files.push(toBytes(folder + entry.name));
        else if (isLookedInto(entry.name)) folders.push(`${folder}${entry.name}/`);
      }
    } catch {
      // A folder that cannot be read holds nothing that the model could have changed.
    }
  }
  return files;
}
