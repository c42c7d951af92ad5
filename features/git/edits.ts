// Follows Pi's `edit` and `write` tools through the one file that they name, which spares two snapshots.
import * as fs from "node:fs";
import type { State } from "../../index.ts";
import { lstatOf } from "../util/files.ts";
import { fieldsOf, fromBytes } from "../util/git.ts";
import { type Entries, type Entry, foldersAbove, isBlob, isSame, NEW_FOLDER } from "./entries.ts";
import { LARGEST_UNTRACKED } from "./ignored.ts";
import { Repository } from "./repository.ts";

/** Once so many files have been edited, a snapshot is taken after all, so that the stored record stays small. */
const MOST_EDITS = 20;

type Edits = State["edits"];

/**
 * Reads one file as an entry of a snapshot. Returns undefined if it is not there, and null if only a whole snapshot
 * can say what writing it changes.
 */
async function readEntry(repository: Repository, path: string): Promise<Entry | null | undefined> {
  const stat = lstatOf(repository.at(path));
  if (!stat) return undefined;
  if (stat === "unreadable" || !stat.isFile() || stat.size > LARGEST_UNTRACKED) return null;
  return { mode: stat.mode, id: await repository.store(fs.readFileSync(repository.at(path))) };
}

/**
 * Returns the edits with this call's file marked as being written. Returns nothing if a snapshot is needed, as when
 * the user has changed that file.
 */
export async function openEdit(
  repository: Repository,
  last: Entries,
  edits: Edits,
  path: string,
): Promise<Edits | undefined> {
  const isElsewhere =
    path.startsWith("../") || foldersAbove(path).some((folder) => last.has(`${folder}/.git`));
  if (isElsewhere || Object.keys(edits).length >= MOST_EDITS) return undefined;
  const known = Object.hasOwn(edits, path) ? edits[path] : last.get(path);
  if (known === null) return edits;
  // A file that no snapshot holds may be private, and is not read.
  const isUnchanged = isBlob(known)
    ? isSame(known, (await readEntry(repository, path)) ?? undefined)
    : !lstatOf(repository.at(path));
  return isUnchanged && (!known || isBlob(known)) ? { ...edits, [path]: null } : undefined;
}

/** Records what each file that was being written holds now. A new file that git ignores is dropped. */
export async function closeEdits(repository: Repository, last: Entries, edits: Edits): Promise<Edits> {
  const closed = new Map(Object.entries(edits));
  for (const [path, entry] of Object.entries(edits)) {
    if (entry) continue;
    closed.delete(path);
    const listing = [
      "ls-files",
      "-zo",
      "-X",
      repository.privatePath("ignored"),
      "--",
      `:(literal)${fromBytes(path)}`,
    ];
    const [name] = last.has(path)
      ? [path]
      : fieldsOf(await repository.run(listing, { index: repository.privatePath("none") }));
    if (name) closed.set(name, (await readEntry(repository, name)) ?? null);
  }
  return Object.fromEntries(closed);
}

/** The last snapshot with the edits laid over it. A file whose edit is still open counts as it is `now`. */
export function withEdits(last: Entries, edits: Edits, now: Entries): Entries {
  const entries = new Map(last);
  for (const [path, noted] of Object.entries(edits)) {
    const entry = noted ?? now.get(path);
    if (!entry) continue;
    entries.set(path, entry);
    for (const folder of foldersAbove(path))
      if (!entries.has(folder)) entries.set(folder, now.get(folder) ?? NEW_FOLDER);
  }
  return entries;
}
