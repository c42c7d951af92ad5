// A cheap look at the project: the files that differ from git's index as it was when the loop began. It writes nothing
// into the project, not even to git.
import * as fs from "node:fs";
import { join, resolve } from "node:path";
import { setImmediate as nextTick } from "node:timers/promises";
import { isFile } from "../../index.ts";
import { FILES_PER_TICK, lstatOf, peek } from "../util/files.ts";
import { fieldsOf, fromBytes, runGit, toBytes } from "../util/git.ts";
import { isLookedInto, isOwnOutput, MOST_FILES, Project } from "./project.ts";
import { Versions } from "./versions.ts";

/** Bytes of the largest file that a look reads. */
const LARGEST_READ = 262_144;
/** Of so many files of the first look a copy is kept, so that the ending can count their changed lines. */
const KEPT_FILES = 1000;

/** The version of each file that differs from that index, or of every file where there is no git. */
export type Look = Map<string, string>;
export interface LineCount {
  added: number;
  removed: number;
}

export class Looks {
  readonly project: Project;
  private readonly folder: string;
  private readonly versions: Versions;

  constructor(project: Project, folder: string) {
    this.project = project;
    this.folder = folder;
    this.versions = new Versions(join(folder, "copies"), LARGEST_READ);
  }

  /** Copies the indexes, and takes the first look. No later commit or `git add` changes what the looks compare with. */
  async first(): Promise<Look> {
    const { root, trees } = this.project;
    for (const [i, tree] of trees.entries()) {
      const cwd = join(root, tree);
      const index = await runGit(["rev-parse", "--git-path", "index"], { cwd });
      copyIndex(resolve(cwd, fromBytes(index).trimEnd()), this.indexOf(i));
    }
    const look = await this.take();
    for (const path of look.keys().take(KEPT_FILES).toArray()) {
      const file = this.project.at(path);
      if (isFile(file) && fs.statSync(file).size <= LARGEST_READ) this.versions.keep(file);
    }
    return look;
  }

  /** Throws if git fails, or too many files differ. */
  async take(): Promise<Look> {
    const look: Look = new Map();
    for (const path of await this.differingPaths()) {
      if (look.size % FILES_PER_TICK === FILES_PER_TICK - 1) await nextTick();
      if (!isOwnOutput(lstatOf(this.project.at(path)))) look.set(path, this.versionOf(path));
    }
    return look;
  }

  versionOf(path: string): string {
    return this.versions.of(this.project.at(path));
  }

  /** The paths that have changed since an earlier look. One that git ignores by now is in no look, and so is read. */
  changed(before: Look, now: Look): string[] {
    const paths = [...new Set([...before.keys(), ...now.keys()])];
    return paths.filter((path) => before.get(path) !== (now.get(path) ?? this.versionOf(path)));
  }

  /** The changed lines of each of these files since the first look. A binary or large file may have no count. */
  async lineCounts(paths: string[], first: Look): Promise<Map<string, LineCount | undefined>> {
    const ofGit = new Map<string, LineCount | undefined>();
    for (const [i, tree] of this.project.trees.entries()) {
      const call = { cwd: join(this.project.root, tree), index: this.indexOf(i) };
      for (const line of fieldsOf(await runGit(["diff-files", "--numstat", "-z"], call))) {
        const [, added, removed, name = ""] = /^(\S+)\t(\S+)\t([^]*)/.exec(line) ?? [];
        const count = added === "-" ? undefined : { added: Number(added), removed: Number(removed) };
        for (const path of this.project.counted([toBytes(tree) + name])) ofGit.set(path, count);
      }
    }
    const countOf = (path: string): LineCount | undefined => {
      const before = first.get(path);
      if (before === undefined && ofGit.has(path)) return ofGit.get(path);
      const copy = before ? this.versions.find(before) : "";
      return copy === undefined ? undefined : countLines(copy, this.project.at(path));
    };
    return new Map(paths.map((path) => [path, countOf(path)]));
  }

  private indexOf(tree: number): string {
    return join(this.folder, `index-${tree}`);
  }

  private async differingPaths(): Promise<string[]> {
    const { project } = this;
    if (project.trees.length === 0) return project.files();
    const listed = await project.listing(["ls-files", "-zmo", "--exclude-standard"], (i) => this.indexOf(i));
    const isOwn = (path: string): boolean => path.split("/").slice(0, -1).every(isLookedInto);
    const paths = listed.length > MOST_FILES ? listed.filter(isOwn) : listed;
    if (paths.length > MOST_FILES) throw new Error("Too many files differ from git's index.");
    return project.counted(paths.filter((path) => !project.trees.includes(`${fromBytes(path)}/`)));
  }
}

/** Copies an index with its time, because git distrusts entries that are as new as the index. */
export function copyIndex(index: string, to: string): void {
  if (isFile(index)) fs.cpSync(index, to, { preserveTimestamps: true, dereference: true });
}

/** Counts the lines that only one of two files has. A missing file has none. */
function countLines(before: string, after: string): LineCount | undefined {
  const surplus = new Map<string, number>();
  for (const [file, sign] of [[before, -1] as const, [after, 1] as const]) {
    const bytes = peek(file, "start", LARGEST_READ + 1);
    if (bytes.length > LARGEST_READ || bytes.includes(0)) return undefined;
    for (const [line] of bytes.toString().matchAll(/[^\n]*\n|[^\n]+/g))
      surplus.set(line, (surplus.get(line) ?? 0) + sign);
  }
  const total = (sign: number): number =>
    surplus.values().reduce((sum, count) => sum + Math.max(0, sign * count), 0);
  return { added: total(1), removed: total(-1) };
}
