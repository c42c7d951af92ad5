// Reads the working tree into the entries of a snapshot.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join, posix } from "node:path";
import { setImmediate as nextTick } from "node:timers/promises";
import { statOf, WINDOWS } from "../../index.ts";
import { isOwnOutput, piFiles } from "../changes/project.ts";
import { FILES_PER_TICK, isRacy, isUntouched, lstatOf, RACY_MS } from "../util/files.ts";
import { fieldsOf, fromBytes, runGit } from "../util/git.ts";
import { type Entries, type Entry, gitQuoted, isLink, parentOf, S_IFLNK, UNCOVERED } from "./entries.ts";
import { type Identity, mayHaveLost, movedIgnored, type Origin, whyUncovered } from "./ignored.ts";
import { Repository } from "./repository.ts";

const FILES_PER_READ = 500;

/** A file as it was when it was last hashed. */
export interface Hashed {
  stat: fs.Stats;
  entry: Entry;
  racy: boolean;
}

/**
 * One reading of the working tree. It reads bytes and modes itself, because git would filter some files and skip
 * others.
 */
export class Scan {
  readonly entries: Entries = new Map();
  readonly hashed = new Map<string, Hashed>();
  /** The files to which this process writes its output. */
  readonly outputs: string[] = [];
  private readonly repository: Repository;
  private readonly known: Map<string, Hashed>;
  private readonly origin: Origin;
  private readonly start?: Entries;
  private readonly isPrivate: (path: string) => boolean;
  private readonly began = Date.now();
  private readonly folders = new Map([["", true]]);
  private readonly touched = new Set<string>();
  private readonly fresh: string[] = [];
  private readonly names = new Map<string, Set<string>>();
  private tracked: string[] = [];
  private inodes?: Set<number>;
  private ignoredMoved?: boolean;
  private trustsBirths?: boolean;

  constructor(repository: Repository, known: Map<string, Hashed>, origin: Origin, start?: Entries) {
    this.repository = repository;
    this.known = known;
    this.origin = origin;
    this.start = start;
    this.isPrivate = piFiles(repository.root, repository.ctx);
  }

  async run(): Promise<this> {
    const { repository } = this;
    const rules = repository.privatePath("ignored");
    fs.writeFileSync(rules, this.origin.rules, "latin1");
    // With no index, git lists every file, whatever flags, conflicts or sparse patterns the user's has.
    const [listed, tracked] = await Promise.all([
      repository.run(["ls-files", "-zo", "-X", rules], { index: repository.privatePath("none") }),
      repository.tracked(),
      this.findTouched(),
    ]);
    const paths = new Set(fieldsOf(listed));
    this.tracked = tracked;
    // The files that git tracks or the round began with may be ignored by now, or gone, so they are added too.
    for (const others of [this.tracked, this.start?.keys() ?? []]) {
      for (const path of others) {
        if (paths.has(path) || this.isPrivate(path)) continue;
        if (this.addFolder(parentOf(path)) && this.isSpelledSo(path)) paths.add(path);
      }
    }
    let count = 0;
    for (const path of paths) {
      if (++count % FILES_PER_TICK === 0) await nextTick();
      if (this.isPrivate(path) || path.endsWith("/.git")) continue;
      if (path.endsWith("/")) await this.addRepository(path.slice(0, -1));
      else this.add(path);
    }
    for (const [folder, real] of Array.from(this.folders)) if (real) this.addEmptyFolders(folder);
    await this.hash();
    return this;
  }

  /** Finds which known files have to be read again. It runs while git lists the paths. */
  private async findTouched(): Promise<void> {
    let count = 0;
    for (const [path, known] of this.known) {
      // Git can write only as fast as this process reads.
      if (++count % FILES_PER_READ === 0) await nextTick();
      const stat = lstatOf(this.repository.at(path));
      if (known.racy || typeof stat !== "object" || !isUntouched(known.stat, stat)) this.touched.add(path);
    }
  }

  /** Whether a path is a folder that is not reached through a link. */
  private addFolder(path: string): boolean {
    const known = this.folders.get(path);
    if (known !== undefined) return known;
    const stat = this.addFolder(parentOf(path)) && lstatOf(this.repository.at(path));
    const real = typeof stat === "object" && stat.isDirectory() && this.isSpelledSo(path);
    if (real) this.entries.set(path, { mode: stat.mode, id: "" });
    this.folders.set(path, real);
    return real;
  }

  private add(path: string): void {
    if (!this.addFolder(parentOf(path))) return;
    const known = this.known.get(path);
    if (known && !this.touched.has(path)) return this.keep(path, known);
    const file = this.repository.at(path);
    const stat = lstatOf(file);
    if (!stat) return;
    if (stat === "unreadable")
      return void this.entries.set(path, { mode: 0, id: stat, gap: UNCOVERED.unreadable });
    if (stat.isDirectory()) return void this.addFolder(path);
    if (isOwnOutput(stat)) return void this.outputs.push(path);
    const source = this.sourceOf(stat);
    const foreign = source !== undefined;
    const gap =
      whyUncovered(file, stat, () => this.tracked.includes(path)) ??
      (source === "ignored" && !this.start?.has(path) ? UNCOVERED.foreign : undefined);
    if (gap) return void this.entries.set(path, { mode: stat.mode, id: `${stat.size} ${stat.mtimeMs}`, gap });
    const entry = { mode: stat.isSymbolicLink() ? S_IFLNK : stat.mode, id: "", foreign };
    this.keep(path, { stat, entry, racy: foreign || isRacy(stat, this.began) });
    this.fresh.push(path);
  }

  private keep(path: string, hashed: Hashed): void {
    this.hashed.set(path, hashed);
    this.entries.set(path, hashed.entry);
  }

  /**
   * Where a file has been moved in from, if it has. One that looks older than the round may also be a copy that the
   * round made.
   */
  private sourceOf({ birthtimeMs, mtimeMs, ino }: fs.Stats): "ignored" | "outside" | undefined {
    const { repository, origin } = this;
    // A file system that counts in whole seconds dates a new file back.
    const born = birthtimeMs || mtimeMs + (mtimeMs % 1000 ? 0 : RACY_MS);
    if (!this.start || born > origin.since) return undefined;
    if ((this.inodes ??= new Set(origin.inodes)).has(ino)) return undefined;
    const hasLost = ([path]: Identity): boolean =>
      path.endsWith("/") && mayHaveLost(join(repository.root, fromBytes(path)), origin.since);
    this.ignoredMoved ??=
      movedIgnored(repository, origin).length > 0 || (origin.ignored?.some(hasLost) ?? true);
    if (this.ignoredMoved) return "ignored";
    this.trustsBirths ??= keepsBirths(repository.privatePath("probe"));
    return this.trustsBirths ? "outside" : undefined;
  }

  /**
   * Whether the disk has this very spelling. A file system that ignores case also finds a file under its name from
   * before a rename.
   */
  private isSpelledSo(path: string): boolean {
    const folder = parentOf(path);
    const normal = (name: string): string => fromBytes(name).normalize();
    if (!this.names.has(folder))
      this.names.set(folder, new Set(this.children(folder)?.map(({ name }) => normal(name))));
    const names = this.names.get(folder);
    return !names?.size || names.has(normal(posix.basename(path)));
  }

  private async addRepository(path: string): Promise<void> {
    if (!this.addFolder(path)) return;
    const id = await stampOfRepository(join(this.repository.root, fromBytes(path)));
    this.entries.set(`${path}/.git`, { mode: 0, id, gap: UNCOVERED.repository });
  }

  /** Adds the folders that hold no file, as git does not list those. */
  private addEmptyFolders(folder: string): void {
    if (this.entries.has(`${folder}/.git`)) return;
    for (const child of this.children(folder) ?? []) {
      if (!child.isDirectory()) continue;
      const path = posix.join(folder, child.name);
      if (this.folders.has(path) || this.isPrivate(path)) continue;
      for (const empty of this.emptyTree(path) ?? []) this.addFolder(empty);
    }
  }

  private emptyTree(folder: string): string[] | undefined {
    const children = this.children(folder);
    if (!children?.every((child) => child.isDirectory())) return undefined;
    const below = children.map(({ name }) => this.emptyTree(`${folder}/${name}`));
    return below.includes(undefined) ? undefined : [folder, ...below.flatMap((paths) => paths ?? [])];
  }

  private children(folder: string): fs.Dirent[] | undefined {
    try {
      return fs.readdirSync(this.repository.at(folder), { withFileTypes: true, encoding: "latin1" });
    } catch {
      // Git lists nothing in such a folder either, so it is named here.
      if (this.entries.has(folder))
        this.entries.set(`${folder}/*`, { mode: 0, id: "unreadable", gap: UNCOVERED.unreadable });
      return undefined;
    }
  }

  private async hash(): Promise<void> {
    const { repository } = this;
    const files: [string, Entry][] = [];
    for (const path of this.fresh) {
      const entry = this.entries.get(path) as Entry;
      if (isLink(entry)) entry.id = await repository.store(fs.readlinkSync(repository.at(path), "buffer"));
      else files.push([path, entry]);
    }
    if (files.length === 0) return;
    const input = files.map(([path]) => `${gitQuoted(path)}\n`).join("");
    const output = await repository.run(["hash-object", "-w", "--no-filters", "--stdin-paths"], { input });
    const ids = output.split("\n");
    for (const [i, [, entry]] of files.entries()) entry.id = ids[i] ?? "";
  }
}

/** Whether a time of birth says when a file was made. On macOS and Windows, a copy may have that of its source. */
function keepsBirths(probe: string): boolean {
  fs.writeFileSync(probe, "");
  fs.utimesSync(probe, new Date("2001"), new Date("2001"));
  return !WINDOWS && fs.lstatSync(probe).birthtimeMs > Date.parse("2002");
}

/** A hash of a nested repository, which changes when one of its files does. */
async function stampOfRepository(cwd: string): Promise<string> {
  const env = { GIT_DIR: join(cwd, ".git"), GIT_WORK_TREE: cwd };
  const listing = await runGit(["ls-files", "-zco", "--exclude-standard"], { cwd, env }).catch(() => "");
  const stamps: string[] = [];
  for (const name of new Set(fieldsOf(listing).toSorted())) {
    const path = join(cwd, fromBytes(name));
    const stat = statOf(path);
    const nested = stat?.isDirectory() && fs.existsSync(join(path, ".git"));
    stamps.push(
      name,
      nested ? await stampOfRepository(path) : `${stat?.size} ${stat?.mtimeMs} ${stat?.mode}`,
    );
  }
  return hash("sha1", stamps.join("\0"));
}
