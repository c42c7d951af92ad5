// Files as a snapshot holds them, and the changes between two snapshots.
import * as fs from "node:fs";
import { posix } from "node:path";
import { quote } from "../util/text.ts";

/** The reasons for which a path can be in no snapshot. */
export const UNCOVERED = {
  repository: "it is in a submodule or another repository",
  unreadable: "it cannot be read",
  large: "it is untracked and over 50 MB",
  foreign: "it was moved here from an ignored path, so it is yours",
  private: "it is in Pi's own folder",
};

/** A file or link and its blob, or a folder. */
export interface Entry {
  mode: number;
  id: string;
  gap?: string; // Why the snapshot cannot hold this path. Its `id` then only tells whether it has changed.
  foreign?: boolean; // The round has moved it here from a place that no snapshot holds, so it is never deleted.
}

/** Paths are from the repository's root, in latin1, which carries any file name unharmed. */
export type Entries = Map<string, Entry>;

/** The working tree at one moment. Its name is its tree's id and a hash of what a tree cannot hold. */
export interface Snapshot {
  name: string;
  tree: string;
  entries: Entries;
}

export interface Change {
  path: string;
  from?: Entry;
  to?: Entry;
}

export const gitQuoted = (path: string): string => quote(path).replaceAll("\n", "\\n");

const { S_IFMT, S_IFDIR } = fs.constants;
export const S_IFLNK = fs.constants.S_IFLNK;
export const NEW_FOLDER: Entry = { mode: S_IFDIR | 0o755, id: "" };
export const isFolder = (entry?: Entry): boolean => ((entry?.mode ?? 0) & S_IFMT) === S_IFDIR;
export const isLink = ({ mode }: Entry): boolean => (mode & S_IFMT) === S_IFLNK;
export const isBlob = (entry?: Entry): entry is Entry => Boolean(entry?.id && !entry.gap);
export const isSame = (a?: Entry, b?: Entry): boolean => a?.id === b?.id && a?.mode === b?.mode;

export const gitMode = (entry: Entry): string =>
  isLink(entry) ? "120000" : entry.mode & 0o100 ? "100755" : "100644";

/** The mode that a file gets from that of git. */
export const fileMode = (mode: string): number => (mode === "120000" ? S_IFLNK : Number.parseInt(mode, 8));

export function differences(before: Entries, after: Entries): Change[] {
  const changes: Change[] = [];
  for (const [path, from] of before) {
    if (!isSame(from, after.get(path))) changes.push({ path, from, to: after.get(path) });
  }
  for (const [path, to] of after) if (!before.has(path)) changes.push({ path, to });
  return changes.sort((a, b) => (a.path < b.path ? -1 : 1));
}

export function isOfFile({ from, to }: Change): boolean {
  return Boolean(from?.id || to?.id);
}

/** Whether a change can be undone. What was never saved cannot come back, and what cannot be saved is never deleted. */
export function canUndo({ from, to }: Change): boolean {
  return from ? !from.gap : !to?.gap && !to?.foreign;
}

export const parentOf = (path: string): string => path.slice(0, Math.max(0, path.lastIndexOf("/")));

export function foldersAbove(path: string): string[] {
  return [...path.matchAll(/\//g)].map(({ index }) => path.slice(0, index));
}

/**
 * Repairs entries into which the user's changes were merged: every path needs its folders, and none may lie under a
 * file.
 */
export function dropOrphans(entries: Entries, now: Entries): void {
  for (const [path, entry] of Array.from(entries)) {
    const folder = posix.dirname(path);
    if (folder === "." || isFolder(entries.get(folder))) continue;
    const isUsers = isSame(entry, now.get(path));
    if (!isUsers && foldersAbove(path).some((above) => entries.get(above)?.id)) entries.delete(path);
    else
      for (const above of foldersAbove(path))
        entries.set(above, isFolder(now.get(above)) ? (now.get(above) as Entry) : NEW_FOLDER);
  }
}
