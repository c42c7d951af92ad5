// Names the version of a file, and keeps copies of versions outside the project.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { attempt } from "../../index.ts";
import { isRacy, isUntouched, lstatOf, namesIn, peek, removeAll } from "../util/files.ts";

/** The most bytes that are copied into one folder. */
const MOST_KEPT_BYTES = 2e9;
/** A version ends in this if the file is executable. */
const EXECUTABLE = "x";

/** Whether a file is still as it was. Gaining the run bit is no change, since older releases did not record that. */
export const isAsBefore = (before: string | undefined, now: string): boolean =>
  now === before || now === before + EXECUTABLE;

/** Copies a file with its mode, or a link as a link. */
export function copyExactly(from: string, to: string): void {
  removeAll(to);
  if (fs.lstatSync(from).isSymbolicLink()) fs.symlinkSync(fs.readlinkSync(from), to);
  else fs.copyFileSync(from, to, fs.constants.COPYFILE_FICLONE);
}

/** A version is a hash of a file's content, or of a link's target. It is empty where there is neither. */
export class Versions {
  private readonly folder: string;
  private readonly mostRead: number;
  private readonly known = new Map<string, { stat: fs.Stats; version: string }>();
  private keptBytes = 0;

  /** Only the user can read the `folder`. For a file over `mostRead` bytes, its size and time stand in for its content. */
  constructor(folder: string, mostRead: number) {
    this.folder = folder;
    this.mostRead = mostRead;
  }

  of(file: string): string {
    const stat = lstatOf(file);
    if (typeof stat !== "object") return "";
    if (stat.isSymbolicLink()) return shortHash(`link ${attempt(() => fs.readlinkSync(file))}`);
    if (!stat.isFile()) return "";
    const known = this.known.get(file);
    if (known && isUntouched(known.stat, stat)) return known.version;
    const content =
      stat.size > this.mostRead ? `${stat.size} ${stat.mtimeMs}` : peek(file, "start", stat.size);
    const version = shortHash(content) + (stat.mode & 0o100 ? EXECUTABLE : "");
    if (!isRacy(stat, Date.now())) this.known.set(file, { stat, version });
    return version;
  }

  /** Keeps a copy of a file, and gives its version. If that fails, `find` has no copy later. */
  keep(file: string): string {
    const version = this.of(file);
    if (!version || this.find(version)) return version;
    attempt(() => {
      this.keptBytes += fs.lstatSync(file).size;
      if (this.keptBytes > MOST_KEPT_BYTES) return;
      copyExactly(file, this.draft());
      fs.renameSync(this.draft(), join(this.folder, version));
    });
    return version;
  }

  /** Keeps content that is in no file, with the mode of the file `like`, and gives its version. */
  keepContent(content: Buffer, like: string): string {
    removeAll(this.draft());
    fs.writeFileSync(this.draft(), content, { mode: fs.statSync(like).mode });
    const version = this.of(this.draft());
    fs.renameSync(this.draft(), join(this.folder, version));
    return version;
  }

  /** The path of the copy of a version. */
  find(version?: string): string | undefined {
    const copy = version && join(this.folder, version);
    return copy && lstatOf(copy) ? copy : undefined;
  }

  keepOnly(versions: string[]): void {
    const wanted = new Set(versions);
    this.keptBytes = 0;
    if (wanted.size === 0) return removeAll(this.folder);
    for (const name of namesIn(this.folder)) if (!wanted.has(name)) removeAll(join(this.folder, name));
  }

  private draft(): string {
    fs.mkdirSync(this.folder, { recursive: true, mode: 0o700 });
    return join(this.folder, "draft");
  }
}

const shortHash = (content: string | Buffer): string => hash("sha1", content).slice(0, 12);
