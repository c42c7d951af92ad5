// Takes, stores and loads the snapshots of a round.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { isFile, type State } from "../../index.ts";
import { copyIndex } from "../changes/look.ts";
import { isProgress, readJson, removeAll, writeJson } from "../util/files.ts";
import {
  type Change,
  differences,
  dropOrphans,
  type Entries,
  type Entry,
  fileMode,
  gitMode,
  isBlob,
  type Snapshot,
} from "./entries.ts";
import { type Origin, originNow } from "./ignored.ts";
import { adoptBareTree, originOfOlderRound } from "./older.ts";
import { Repository } from "./repository.ts";
import { type Hashed, Scan } from "./scan.ts";

/** Holds the snapshots of the open round, in memory and on disk. */
export class Snapshots {
  readonly repository: Repository;
  private compared?: { before: Entries; after: Entries; changes: Change[] };
  private outputs: string[] = [];
  private origin?: Origin;
  private hashed = new Map<string, Hashed>();
  /** What the loop's own index holds. */
  private indexed?: Pick<Snapshot, "tree" | "entries">;
  private readonly recent = new Map<string, Snapshot>();

  constructor(repository: Repository) {
    this.repository = repository;
  }

  /** The first snapshot of a round. It fixes what is ignored, and notes what HEAD and the index hold. */
  async begin({ ignoredAtStart }: State): Promise<Snapshot> {
    const { repository } = this;
    const origin = await originNow(repository, Date.now(), ignoredAtStart ?? "");
    this.origin = origin;
    const entries = await this.scan(origin);
    origin.inodes = Array.from(this.hashed.values(), ({ stat }) => stat.ino);
    this.recent.clear();
    for (const name of fs.readdirSync(repository.folder))
      if (name !== "index") removeAll(repository.privatePath(name));
    fs.writeFileSync(repository.privatePath("origin"), JSON.stringify(origin));
    copyIndex(join(repository.gitFolder, "index"), repository.privatePath("staged"));
    return this.save(entries);
  }

  async take(start: Snapshot): Promise<Snapshot> {
    return this.save(await this.scan(await this.originOf(), start.entries));
  }

  async save(entries: Entries): Promise<Snapshot> {
    const tree = await this.treeOf(entries);
    const special: [string, Entry][] = [];
    for (const [path, entry] of entries) {
      if (!isBlob(entry) || entry.mode !== fileMode(gitMode(entry)))
        special.push([path, { ...entry, foreign: undefined }]);
    }
    const text = JSON.stringify(special.sort(([a], [b]) => (a < b ? -1 : 1)));
    const snapshot = { name: `${tree}-${hash("sha1", text).slice(0, 12)}`, tree, entries };
    // A full disk must not tear a file that the state already names.
    if (!this.has(snapshot.name))
      fs.writeFileSync(this.repository.privatePath(snapshot.name), text, { flush: true });
    this.recent.set(snapshot.name, snapshot);
    return snapshot;
  }

  has(name: string): boolean {
    return this.special(name) !== undefined;
  }

  async load(name: string): Promise<Snapshot> {
    const known = this.recent.get(name);
    if (known) return known;
    const [tree = "", extra] = name.split("-");
    const special = this.special(name);
    if (extra && !special) throw new Error(`the snapshot ${name} is gone from ${this.repository.folder}`);
    const files = await this.repository.files(tree);
    const entries = special
      ? new Map([...files, ...special])
      : await adoptBareTree(this.repository, tree, files, await this.scan(await this.originOf(), files));
    this.recent.set(name, { name, tree, entries });
    return { name, tree, entries };
  }

  /** The changes between two snapshots. The progress file and the loop's own output are never among them. */
  changes(before: Pick<Snapshot, "entries">, after: Snapshot): Change[] {
    const all = this.compare(before.entries, after.entries);
    return all.filter(({ path }) => !isProgress(path) && !this.outputs.includes(path));
  }

  /**
   * Gives `start` the old version of each file that a sparse checkout had left out, and that the round has written. Git
   * no longer takes such a file for left out, so deleting it again would pass for a deletion.
   */
  async withSparseFiles(start: Snapshot, end: Snapshot): Promise<Snapshot> {
    const { repository } = this;
    const news = new Set(this.changes(start, end).flatMap(({ path, from }) => (from ? [] : path)));
    if (news.size === 0 || !isFile(join(repository.gitFolder, "info/sparse-checkout"))) return start;
    const listing = await repository.run(["ls-files", "-stz"], { index: repository.privatePath("staged") });
    const entries = new Map(start.entries);
    for (const [, mode = "", id = "", path = ""] of listing.matchAll(
      /(?<![^\0])S (1[02]\d+) (\w+) 0\t([^\0]+)/g,
    ))
      if (news.has(path)) entries.set(path, { mode: fileMode(mode), id: await repository.smudged(path, id) });
    if (entries.size === start.entries.size) return start;
    dropOrphans(entries, end.entries);
    return this.save(entries);
  }

  /** The files of HEAD and of the index as the round began. */
  async heldAtStart(): Promise<Entries[]> {
    const { repository } = this;
    return [
      await repository.files((await this.originOf()).head),
      await repository.files(undefined, repository.privatePath("staged")),
    ];
  }

  /** Forgets what git was thought to have stored. This is called after a failure. */
  distrust(): void {
    this.hashed = new Map();
    this.indexed = undefined;
  }

  forget(): void {
    this.distrust();
    removeAll(this.repository.folder);
  }

  /** After a round, several steps compare the same two snapshots. */
  private compare(before: Entries, after: Entries): Change[] {
    if (this.compared?.before !== before || this.compared.after !== after) {
      this.compared = { before, after, changes: differences(before, after) };
    }
    return this.compared.changes;
  }

  private special(name: string): [string, Entry][] | undefined {
    return readJson(join(this.repository.folder, name));
  }

  async originOf(): Promise<Origin> {
    const { repository } = this;
    return (this.origin ??=
      readJson<Origin>(join(repository.folder, "origin")) ?? (await originOfOlderRound(repository)));
  }

  async amendOrigin(more: Partial<Origin>): Promise<void> {
    this.origin = { ...(await this.originOf()), ...more };
    writeJson(this.repository.privatePath("origin"), this.origin);
  }

  /** Reads the working tree. A file may vanish between being listed and being read, so one failure is not yet a fault. */
  private async scan(origin: Origin, start?: Entries): Promise<Entries> {
    const look = (): Promise<Scan> => new Scan(this.repository, this.hashed, origin, start).run();
    const { entries, hashed, outputs } = await look().catch(look);
    this.outputs = outputs;
    this.hashed = hashed;
    return entries;
  }

  private async treeOf(entries: Entries): Promise<string> {
    const index = this.repository.privatePath("index");
    const known = isFile(index) ? this.indexed : undefined;
    const changes = this.compare(known?.entries ?? new Map(), entries);
    if (known && changes.length === 0) return known.tree;
    this.indexed = undefined;
    if (!known) for (const file of [index, `${index}.lock`]) fs.rmSync(file, { force: true });
    this.indexed = { tree: await this.repository.writeTree(index, changes), entries };
    return this.indexed.tree;
  }
}
