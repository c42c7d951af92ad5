// Changes the working tree back to what a snapshot holds.
import * as fs from "node:fs";
import { basename, dirname, join, posix } from "node:path";
import { HALF_WRITTEN, lstatOf, relativePath } from "../util/files.ts";
import { fromBytes } from "../util/git.ts";
import { type Change, type Entries, type Entry, foldersAbove, isBlob, isFolder, isLink } from "./entries.ts";
import { makeBelow, Repository } from "./repository.ts";

/** Gives each path the `from` side of its change. Returns the names of what had to be moved out of the way, each with the reason. */
export function revert(
  repository: Repository,
  now: Entries,
  changes: Change[],
): Promise<Record<string, string>> {
  return applyOldSides(repository, now, changes).catch((error: NodeJS.ErrnoException & { dest?: string }) => {
    const path = error.dest ?? error.path;
    if (!path || (error.code !== "EPERM" && error.code !== "EBUSY")) throw error;
    const name = relativePath(repository.root, path);
    throw new Error(
      `${name} cannot be put back (${error.code}). It is probably open in another program: close it there.`,
    );
  });
}

async function applyOldSides(
  repository: Repository,
  now: Entries,
  changes: Change[],
): Promise<Record<string, string>> {
  const modes = new Map<string, number>();
  // A read-only folder is made writable for as long as this takes.
  for (const folder of new Set(changes.flatMap(({ path }) => [...foldersAbove(path), path]))) {
    const entry = now.get(folder);
    if (!entry || !isFolder(entry) || (entry.mode & 0o700) === 0o700) continue;
    modes.set(folder, entry.mode);
    fs.chmodSync(repository.at(folder), (entry.mode & 0o7777) | 0o700);
  }
  const moved: Record<string, string> = {};
  for (const change of changes.toReversed()) {
    const name = clearAway(repository, change);
    if (name) moved[name] = `it stood in the place of ${fromBytes(change.path)}, and was moved here`;
  }
  for (const { path, from, to } of changes) {
    if (!from || !isFolder(from)) continue;
    if (!to && lstatOf(repository.at(path))) respell(join(repository.root, fromBytes(path)));
    makeBelow(repository.root, path);
    modes.set(path, from.mode);
  }
  const files = changes.flatMap(({ path, from }) => (isBlob(from) ? { path, ...from } : []));
  for await (const [file, content] of repository.contents(files))
    replaceFile(repository, file.path, file, content);
  for (const path of [...modes.keys()].toSorted().toReversed()) {
    const stat = lstatOf(repository.at(path));
    if (typeof stat === "object" && stat.isDirectory())
      fs.chmodSync(repository.at(path), (modes.get(path) ?? 0) & 0o7777);
  }
  return moved;
}

/** Takes away a change's `to` side, unless a file will simply replace it. Gives where it was moved to. */
function clearAway(repository: Repository, { path, from, to }: Change): string | undefined {
  if (!to || (isFolder(from) && isFolder(to))) return undefined;
  if (to.gap || to.foreign) return moveAside(repository, path);
  const file = repository.at(path);
  if (!isFolder(to) && !isBlob(from)) fs.unlinkSync(file);
  else if (isFolder(to) && fs.readdirSync(file).length === 0) fs.rmdirSync(file);
  else if (isFolder(to) && from) return moveAside(repository, path);
  return undefined;
}

/** Moves what is in the way, and is in no snapshot, to a free name in the root. Gives that name. */
function moveAside(repository: Repository, path: string): string {
  let name = `${basename(path)}.kept`;
  for (let i = 2; lstatOf(repository.at(name)); i++) name = `${basename(path)}.kept-${i}`;
  fs.renameSync(repository.at(path), repository.at(name));
  return name;
}

/**
 * Restores the case of a folder's name. Where case is ignored, a renamed folder that ignored files have kept in place
 * still answers to its old name.
 */
function respell(folder: string): void {
  const [names, wanted] = [fs.readdirSync(dirname(folder)), basename(folder)];
  const actual = names.find((name) => name.toLowerCase() === wanted.toLowerCase());
  if (actual && !names.includes(wanted)) fs.renameSync(join(dirname(folder), actual), folder);
}

/** Writes a file by way of a draft, so that a crash or a full disk leaves the old file or the new one, and never a part. */
function replaceFile(repository: Repository, path: string, entry: Entry, content: Buffer): void {
  const draft = repository.at(posix.join(posix.dirname(path), HALF_WRITTEN));
  try {
    fs.rmSync(draft, { force: true });
    if (isLink(entry)) fs.symlinkSync(content, draft);
    else {
      fs.writeFileSync(draft, content, { mode: 0o600 });
      fs.chmodSync(draft, entry.mode & 0o7777);
    }
    fs.renameSync(draft, repository.at(path));
  } finally {
    fs.rmSync(draft, { force: true });
  }
}
