// The project's repository, as checkpoints and `/loop-branch` use it.
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { join, posix } from "node:path";
import * as Pi from "@earendil-works/pi-coding-agent";
import { statOf } from "../../index.ts";
import { copyIndex } from "../changes/look.ts";
import { matchingPaths } from "../changes/project.ts";
import { isRacy, isUntouched, removeAll } from "../util/files.ts";
import {
  fieldsOf,
  fromBytes,
  gitBytes,
  type GitCall,
  mergeFiles,
  records,
  runGit,
  toBytes,
} from "../util/git.ts";
import { listed } from "../util/text.ts";
import { type Change, type Entries, type Entry, fileMode, foldersAbove, gitMode, isBlob } from "./entries.ts";

/** A batch of blobs is read whole, so it ends with the one that brings it over this many bytes. */
const BYTES_AT_ONCE = 4_000_000;

export const LOOP_IDENTITY = Object.fromEntries(
  ["AUTHOR", "COMMITTER"].flatMap((role) => [
    [`GIT_${role}_NAME`, "pi-loop"],
    [`GIT_${role}_EMAIL`, "pi-loop@localhost"],
  ]),
);

/**
 * Makes a folder and those above it, but never `base` itself: if that has been moved away, its place must be free when
 * it comes back. Without `base` nothing is made, and the write that follows fails.
 */
export function makeBelow(base: string, path: string): void {
  for (const folder of [...foldersAbove(path), path]) {
    try {
      fs.mkdirSync(Buffer.from(`${toBytes(base)}/${folder}`, "latin1"));
    } catch (error) {
      const { code } = error as NodeJS.ErrnoException;
      if (code !== "EEXIST" && code !== "ENOENT") throw error;
    }
  }
}

/** The project's repository, and a folder of the loop's own in it. */
export class Repository {
  readonly ctx: Pi.ExtensionContext;
  readonly root: string;
  readonly gitFolder: string;
  private readonly prefix: string;
  private readonly rootBytes: string;
  /** The paths of the user's index, for as long as that is untouched. */
  private indexed?: { stat: fs.Stats; paths: string[] };

  private constructor(ctx: Pi.ExtensionContext, [root = "", gitFolder = "", prefix = ""]: string[]) {
    this.ctx = ctx;
    this.root = fromBytes(root);
    this.gitFolder = fromBytes(gitFolder);
    this.prefix = prefix;
    this.rootBytes = `${root}/`;
  }

  static async open(ctx: Pi.ExtensionContext): Promise<Repository> {
    const found = await runGit(["rev-parse", "--show-toplevel", "--absolute-git-dir", "--show-prefix"], {
      cwd: ctx.cwd,
    });
    return new Repository(ctx, found.split("\n"));
  }

  get folder(): string {
    return join(this.gitFolder, this.ownPath);
  }

  private get ownPath(): string {
    return `pi-loop/${this.ctx.sessionManager.getSessionId()}`;
  }

  /**
   * The path of a file in the loop's own folder, which is made if need be. If the repository has gone, it is not made
   * again.
   */
  privatePath(name: string): string {
    if (!fs.existsSync(this.folder)) makeBelow(this.gitFolder, toBytes(this.ownPath));
    return join(this.folder, name);
  }

  at(path: string): Buffer {
    return Buffer.from(this.rootBytes + path, "latin1");
  }

  /** A path of a snapshot as the user would type it in the loop's folder. */
  fromCwd(path: string): string {
    return fromBytes(posix.relative(`/${this.prefix}`, `/${path}`));
  }

  /** The reverse of `fromCwd`. A path outside the repository begins with two dots. */
  fromRoot(path: string): string {
    return posix.join(this.prefix, toBytes(path));
  }

  namesOf(changes: Change[]): string {
    return listed(changes.map(({ path }) => this.fromCwd(path)));
  }

  /** Runs git in this repository, which is named to it so that it never finds an outer one. */
  bytes(args: string[], call: Partial<GitCall> = {}): Promise<Buffer> {
    const env = { GIT_DIR: this.gitFolder, GIT_WORK_TREE: this.root, ...call.env };
    return gitBytes(args, { cwd: this.root, ...call, env });
  }

  async run(args: string[], call?: Partial<GitCall>): Promise<string> {
    return (await this.bytes(args, call)).toString("latin1");
  }

  async line(args: string[], call?: Partial<GitCall>): Promise<string> {
    return (await this.run(args, call)).replace(/\n+$/, "");
  }

  async withScratch<Result>(use: (path: string) => Promise<Result>): Promise<Result> {
    const path = join(this.gitFolder, `pi-loop-${randomUUID()}`);
    try {
      return await use(path);
    } finally {
      removeAll(path);
    }
  }

  succeeds(args: string[], call?: Partial<GitCall>): Promise<boolean> {
    return this.bytes(args, call).then(Boolean, () => false);
  }

  async isSet(setting: string, usual: boolean): Promise<boolean> {
    return (await this.line(["config", "--bool", "--default", `${usual}`, setting])) === "true";
  }

  /** The commit that a name stands for. Empty if there is none, as for HEAD before the first commit. */
  commitOf(name: string, ...filters: string[]): Promise<string> {
    return this.line(["rev-list", "-1", "--ignore-missing", ...filters, name, "--"]);
  }

  async descends(commit: string, ancestor: string): Promise<boolean> {
    return !ancestor || this.succeeds(["merge-base", "--is-ancestor", ancestor, commit]);
  }

  /** The paths in which the files differ from a commit. A copy of the user's index spares reading most. */
  differingFrom(commit: string): Promise<string[]> {
    return this.withScratch(async (index) => {
      copyIndex(join(this.gitFolder, "index"), index);
      await this.run(["read-tree", ...(commit ? ["--reset", commit] : ["--empty"])], { index });
      return fieldsOf(await this.run(["ls-files", "-zmo", "--exclude-standard"], { index })).toSorted();
    });
  }

  async tracked(): Promise<string[]> {
    const [now, stat] = [Date.now(), statOf(join(this.gitFolder, "index"))];
    if (stat && this.indexed && isUntouched(this.indexed.stat, stat)) return this.indexed.paths;
    const paths = fieldsOf(await this.run(["ls-files", "-z"]));
    this.indexed = stat && !isRacy(stat, now) ? { stat, paths } : undefined;
    return paths;
  }

  /** The files of a tree or, without one, of an index. */
  async files(tree?: string, index?: string): Promise<Entries> {
    if (tree === "") return new Map();
    const listing = await this.run(tree ? ["ls-tree", "-rz", tree] : ["ls-files", "-sz"], { index });
    const lines = listing.matchAll(/(\d+) (?:blob |commit )?(\w+)(?: \d)?\t([^\0]+)\0/g);
    const files = [...lines].filter(([, mode]) => mode !== "160000");
    return new Map(files.map(([, mode = "", id = "", path = ""]) => [path, { mode: fileMode(mode), id }]));
  }

  async *contents<Blob extends Entry>(entries: Blob[]): AsyncGenerator<[Blob, Buffer], void> {
    if (entries.length === 0) return;
    const idsOf = (blobs: Blob[]): Partial<GitCall> => ({ input: blobs.map(({ id }) => `${id}\n`).join("") });
    const sizes = (await this.line(["cat-file", "--batch-check=%(objectsize)"], idsOf(entries)))
      .split("\n")
      .map(Number);
    const lost = entries.find((_entry, i) => Number.isNaN(sizes[i]));
    if (lost) throw new Error(`git has lost the object ${lost.id}`);
    for (let from = 0, to = 0; from < entries.length; from = to) {
      for (let bytes = 0; to < entries.length && bytes < BYTES_AT_ONCE; to++) bytes += sizes[to] ?? 0;
      const batch = entries.slice(from, to);
      const output = await this.bytes(["cat-file", "--batch=%(objectsize)"], idsOf(batch));
      let at = 0;
      for (const [i, entry] of batch.entries()) {
        const start = output.indexOf("\n", at) + 1;
        at = start + (sizes[from + i] ?? 0) + 1;
        yield [entry, output.subarray(start, at - 1)];
      }
    }
  }

  store(input: Buffer): Promise<string> {
    return this.line(["hash-object", "-w", "--no-filters", "--stdin"], { input });
  }

  /** Brings an index from one side of these changes to the other, and gives its tree. */
  async writeTree(index: string, changes: Change[]): Promise<string> {
    const gone = changes.flatMap(({ path, from, to }) =>
      isBlob(from) && !isBlob(to) ? `0 ${"0".repeat(from.id.length)}\t${path}` : [],
    );
    const there = changes.flatMap(({ path, to }) => (isBlob(to) ? `${gitMode(to)} ${to.id}\t${path}` : []));
    await this.run(["update-index", "-z", "--index-info"], { index, input: records([...gone, ...there]) });
    return this.line(["write-tree"], { index });
  }

  /** The changes that `git ls-files` selects with these arguments, in the project directory. */
  async matching(changes: Change[], selection: string[], config?: string[]): Promise<Change[]> {
    const indexed = (path: string): string => path.replace(/\/\.git$/, "/git");
    // One index cannot hold a path both as a file and as a folder.
    const sides = (["from", "to"] as const).map((side) => {
      const paths = changes.flatMap((change) => (change[side]?.id ? indexed(change.path) : []));
      return matchingPaths({ root: this.root, cwd: this.ctx.cwd }, paths, selection, config);
    });
    const matched = await Promise.all(sides);
    return changes.filter(({ path }) => matched.some((side) => side.has(indexed(path))));
  }

  /** The blob that git's filters and its conversion of line ends make of a file's bytes. */
  async filtered(path: string, { id }: Entry): Promise<string> {
    const input = await this.bytes(["cat-file", "blob", id]);
    return this.line(["hash-object", "-w", `--path=${fromBytes(path)}`, "--stdin"], { input });
  }

  /** The reverse of `filtered`: the blob with the bytes that a checkout would write. */
  async smudged(path: string, id: string): Promise<string> {
    return this.store(await this.bytes(["cat-file", "--filters", `--path=${fromBytes(path)}`, id]));
  }

  /** Merges the blobs `ours`, `base` and `theirs`. Where hunks overlap, `winner` decides. Binary files give nothing. */
  merge(
    ids: string[],
    winner: "--ours" | "--theirs",
  ): Promise<{ id: string; overlapped: boolean } | undefined> {
    return this.withScratch(async (folder) => {
      fs.mkdirSync(folder);
      const files: string[] = [];
      for await (const [, content] of this.contents(ids.map((id) => ({ id, mode: 0 })))) {
        files.push(join(folder, `${files.length}`));
        fs.writeFileSync(files.at(-1) ?? "", content);
      }
      const clean = await mergeFiles(files);
      const result = clean ?? (await mergeFiles(files, winner));
      return result && { id: await this.store(result), overlapped: !clean };
    });
  }
}
