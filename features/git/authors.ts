// Tells the user's changes from the model's by when they were made: while a tool call or a check ran, or not.
import * as fs from "node:fs";
import { join, posix } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { namesIn, readJson } from "../files.ts";
import { type Change, foldersAbove, isFolder, parentOf, type Snapshot, UNCOVERED } from "./entries.ts";
import { inodeOf, lstatOf, REBUILT } from "./ignored.ts";
import { Repository } from "./repository.ts";

/** The longest wait for the file system's clock to move on, in ms. Where it is coarser, a tie counts as the model's. */
const LONGEST_TICK = 25;
const MOST_WATCHED = 5000;
/** So many changes are written to the journal as they come. Further ones wait for the next beat. */
const SAVED_AT_ONCE = 200;

export type Author = "model" | "user";

/** Times are those of the file system. It is on disk, so that what follows a crash is the user's. */
interface Journal {
  since: number; // The last snapshot. Only what came after it counts.
  busy: [from: number, to: number][];
  marks: Record<string, Author[]>; // Who has been seen to change a path.
  blind?: boolean; // A folder could not be watched.
}

/** Owns the journal, and a watcher for each folder. It takes no snapshot, and reads no file. */
export class Authors {
  private readonly repository: Repository;
  private readonly watchers = new Map<string, { watcher: fs.FSWatcher; inode?: number }>();
  private journal?: Journal;
  private running = 0;
  private marked = 0;
  private coarse = false;
  private saving?: NodeJS.Immediate;

  constructor(repository: Repository) {
    this.repository = repository;
    this.journal = readJson<Journal>(join(repository.folder, "journal"));
  }

  /** Starts anew from a snapshot, and the time at which it was begun. */
  from({ entries }: Snapshot, since: number): void {
    this.journal = { since, busy: this.journal?.busy.slice(this.running ? -1 : Infinity) ?? [], marks: {} };
    this.marked = 0;
    this.watch("");
    for (const [path, entry] of entries) if (isFolder(entry)) this.watch(path);
    this.save();
  }

  async workBegins(): Promise<void> {
    if (this.running++ > 0 || !this.journal) return;
    const now = await this.nextTick();
    this.journal.busy.push([now, Infinity]);
    this.save();
  }

  async workEnds(): Promise<void> {
    const open = this.journal?.busy.at(-1);
    if (this.running === 0 || --this.running > 0 || open?.[1] !== Infinity) return;
    open[1] = this.clock();
    await this.nextTick();
    this.save();
  }

  /** A crash leaves work without an end. It is taken to have lasted until the last of these. */
  beat(): void {
    if (this.running > 0) this.save();
  }

  /** Where nothing tells, a change is the model's, so that a guard holds. */
  of({ path, from, to }: Change): Author | "both" {
    const { journal } = this;
    if (!journal || (to ?? from)?.gap === UNCOVERED.repository) return "model";
    const stat = lstatOf(this.repository.at(path));
    const times = typeof stat === "object" ? [stat.ctimeMs, stat.birthtimeMs] : [];
    const seen = new Set([...this.marksOf(path), ...this.during(times)]);
    if (seen.size > 0) return seen.size > 1 ? "both" : ([...seen][0] ?? "model");
    // It has come or gone with its folder, or unseen.
    const folders = ["", ...foldersAbove(path)].toReversed();
    const above = folders.flatMap((folder) => this.marksOf(folder));
    if (above.length > 0) return above.includes("model") ? "model" : "user";
    if (journal.blind && journal.busy.length > 0) return "model";
    return this.during(folders.map((folder) => this.changedAt(folder)))[0] ?? "model";
  }

  close(): void {
    for (const { watcher } of this.watchers.values()) watcher.close();
    this.watchers.clear();
    clearImmediate(this.saving);
    this.journal = this.saving = undefined;
  }

  private marksOf(path: string): Author[] {
    return this.journal?.marks[`/${path}`] ?? [];
  }

  private during(times: number[]): Author[] {
    const { since = Infinity, busy = [] } = this.journal ?? {};
    const isBusy = (time: number): boolean => busy.some(([from, to]) => from <= time && time <= to);
    return times
      .filter((time) => time > since || isBusy(time))
      .map((time) => (isBusy(time) ? "model" : "user"));
  }

  private changedAt(path: string): number {
    const stat = lstatOf(this.repository.at(path));
    return typeof stat === "object" ? stat.ctimeMs : 0;
  }

  private watch(folder: string): void {
    if (this.watchers.has(folder) || !this.journal) return;
    try {
      if (this.watchers.size >= MOST_WATCHED) throw new Error("too many folders");
      const path = this.repository.at(folder);
      const watcher = fs.watch(path, { persistent: false, encoding: "latin1" }, (_event, name) => {
        if (name && name !== ".git") this.observe(posix.join(folder, name));
      });
      watcher.on("error", () => this.unwatch(folder));
      this.watchers.set(folder, { watcher, inode: inodeOf(path) });
    } catch {
      this.journal.blind = true;
    }
  }

  private unwatch(folder: string): void {
    for (const [path, { watcher }] of this.watchers) {
      if (path !== folder && !path.startsWith(`${folder}/`)) continue;
      watcher.close();
      this.watchers.delete(path);
    }
  }

  /** A file keeps only the time of its last change, so each is noted before another can follow. */
  private observe(path: string): void {
    const [marks, watched] = [this.marksOf(path), this.watchers.get(path)];
    if (!this.journal || (this.running > 0 && marks.includes("model") && !watched)) return;
    const found = lstatOf(this.repository.at(path));
    const stat = typeof found === "object" ? found : undefined;
    if (watched && watched.inode !== stat?.ino) this.unwatch(path);
    const [author] = this.during([stat?.ctimeMs ?? this.changedAt(parentOf(path))]);
    if (!author || marks.includes(author)) return;
    this.journal.marks[`/${path}`] = [...marks, author];
    if (this.marked++ < SAVED_AT_ONCE) this.saving ??= setImmediate(() => this.save());
    if (
      !stat?.isDirectory() ||
      this.watchers.has(path) ||
      author === "model" ||
      REBUILT.test(posix.basename(path))
    )
      return;
    this.watch(path);
    for (const name of namesIn(this.repository.at(path)))
      if (name !== ".git") this.observe(`${path}/${name}`);
  }

  /** The project's file system may have another clock than this process, and a coarser one. */
  clock(): number {
    try {
      const file = this.repository.own("clock");
      fs.writeFileSync(file, ".");
      return fs.lstatSync(file).ctimeMs;
    } catch {
      // The next snapshot fails too, and says why.
      return Date.now();
    }
  }

  /** Afterwards, no earlier change can have the same time as a later one. */
  private async nextTick(): Promise<number> {
    const [before, deadline] = [this.clock(), performance.now() + LONGEST_TICK];
    for (;;) {
      await sleep(1);
      const now = this.clock();
      if (now > before || this.coarse) return now;
      this.coarse = performance.now() > deadline;
    }
  }

  private save(): void {
    clearImmediate(this.saving);
    this.saving = undefined;
    if (!this.journal) return;
    const busy = this.journal.busy.map(([from, to]) => [from, to === Infinity ? this.clock() : to]);
    try {
      fs.writeFileSync(this.repository.own("journal"), JSON.stringify({ ...this.journal, busy }));
    } catch {
      // Without a journal, all that a crash leaves is the model's.
    }
  }
}
