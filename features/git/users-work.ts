// Makes sure that no take-back undoes what is not the round's: it merges such changes into the snapshot that the round
// began with, which is what a take-back restores. They are the user's edits and moves of HEAD, and changes of unknown
// origin, which may be the user's.
import type { Move } from "../changes/moves.ts";
import {
  type Change,
  differences,
  dropOrphans,
  type Entries,
  type Entry,
  foldersAbove,
  isBlob,
  isLink,
  isSame,
} from "./entries.ts";
import { Repository } from "./repository.ts";

const isRegular = (entry?: Entry): entry is Entry => isBlob(entry) && !isLink(entry);

function setEntry(entries: Entries, path: string, entry?: Entry): void {
  if (entry) entries.set(path, entry);
  else entries.delete(path);
}

/** One merge of what the user has done between two snapshots. */
export class UsersWork {
  /** The files as they would be without the round. */
  readonly start: Entries;
  /** Paths in which an edit of the user's overlaps the round's, and so goes back with it. */
  readonly overlaps: string[] = [];
  /** Each path that a move of HEAD has brought into `start`, and its blob in that commit. */
  readonly brought: Record<string, string> = {};
  private readonly repository: Repository;
  private readonly now: Entries;

  constructor(repository: Repository, start: Entries, now: Entries) {
    this.repository = repository;
    this.start = new Map(start);
    this.now = now;
  }

  /**
   * Takes in the changes of a move of HEAD. `before` is given if no tool has run since that snapshot. It then gets the
   * move too, so that what still differs from the files is an edit of the user's.
   */
  async addMove({ kind }: Move, changes: Change[], before?: Entries): Promise<void> {
    for (const change of changes) {
      const { path } = change;
      const [first, now] = [this.start.get(path), this.now.get(path)];
      if (first?.gap || now?.gap) continue;
      this.brought[path] = change.to?.id ?? "";
      if (before && isSame(first, before.get(path))) continue;
      const wins = Boolean(before) || kind === "checkout" || isSame(await this.moved(now, change, true), now);
      if (!wins && kind === "reset") continue;
      const isCommitted = kind === "commit" && (await this.asInGit(path, now)) === change.to?.id;
      for (const entries of before ? [this.start, before] : [this.start]) {
        setEntry(entries, path, isCommitted ? now : await this.moved(entries.get(path), change, wins));
      }
      // A folder that is still needed comes back in `finish`.
      for (const folder of foldersAbove(path)) if (!this.now.has(folder)) this.start.delete(folder);
    }
  }

  /** Takes in changes that were made while no tool ran. `from` is the version that the round has left. */
  async addEdits(changes: Change[]): Promise<void> {
    for (const change of changes) setEntry(this.start, change.path, await this.withoutRound(change));
  }

  /** Gives the new start, or nothing if it is the old one. */
  finish(old: Entries): Entries | undefined {
    dropOrphans(this.start, this.now);
    return differences(old, this.start).length > 0 ? this.start : undefined;
  }

  /** What a path would hold with the user's edit and without the round's. */
  private async withoutRound({ path, from, to }: Change): Promise<Entry | undefined> {
    const first = this.start.get(path);
    if (isSame(first, from) || isSame(first, to) || !to?.id || !from?.id) return to;
    if (to.gap) return first;
    const mode = first && to.mode === from.mode ? first.mode : to.mode;
    if (to.id === from.id) return first && { ...first, mode };
    const merged =
      isRegular(to) && isRegular(from) && isRegular(first)
        ? await this.repository.merge([to.id, from.id, first.id], "--theirs")
        : undefined;
    if (!merged || merged.overlapped) this.overlaps.push(path);
    return merged ? { id: merged.id, mode } : first;
  }

  /** A version of a file with a move's change in it. Blobs of commits have passed git's filters, so the merge is done in that form. */
  private async moved(
    entry: Entry | undefined,
    { path, from, to }: Change,
    wins: boolean,
  ): Promise<Entry | undefined> {
    const now = this.now.get(path);
    const held = entry && entry.id === from?.id ? entry.id : await this.asInGit(path, entry);
    if (held !== from?.id && !wins && !(isRegular(entry) && isRegular(from) && isRegular(to))) return entry;
    // After `git rm --cached`, a commit deletes a file that is still there.
    if (!to) return wins ? undefined : entry;
    const merged =
      held && held !== from?.id && isRegular(from) && isRegular(to)
        ? await this.repository.merge([held, from.id, to.id], wins ? "--theirs" : "--ours")
        : undefined;
    const id = merged?.id ?? (wins || held === from?.id ? to.id : held);
    const mode = entry && from?.mode === to.mode ? entry.mode : to.mode;
    if (!id || (id === held && mode === entry?.mode)) return entry;
    if (id === now?.id || id === (await this.asInGit(path, now))) return now;
    if (isLink(to)) return to;
    return { id: await this.repository.smudged(path, id), mode };
  }

  /** The blob that `git add` would make of a file. */
  private async asInGit(path: string, entry?: Entry): Promise<string | undefined> {
    if (!entry?.id) return undefined;
    return isLink(entry) ? entry.id : this.repository.filtered(path, entry);
  }
}
