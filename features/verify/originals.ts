// Keeps the bytes of the files that define the check, as the user left them, outside the project.
import * as fs from "node:fs";
import { join } from "node:path";
import type * as Pi from "@earendil-works/pi-coding-agent";
import { isFile, statOf } from "../../index.ts";
import { namesIn, privateFile } from "../util/files.ts";

const MOST_BYTES = 2e9;

/** One folder of files that are named by their hash. Only the user can read it. */
export class Originals {
  private readonly folder: string;
  private readonly tried = new Set<string>();
  private bytes = 0;

  constructor(ctx: Pi.ExtensionContext) {
    this.folder = `${privateFile(ctx)}-originals`;
  }

  /** Saves a copy of a file under its hash. If that fails, the copy is missing later, which leaves a doubt. */
  keep(file: string, content: string): void {
    if (!content || this.tried.has(content)) return;
    this.tried.add(content);
    this.bytes += statOf(file)?.size ?? 0;
    if (this.bytes > MOST_BYTES || this.find(content)) return;
    const kept = join(this.folder, content);
    try {
      fs.mkdirSync(this.folder, { recursive: true, mode: 0o700 });
      fs.copyFileSync(file, `${kept}.part`, fs.constants.COPYFILE_FICLONE);
      fs.renameSync(`${kept}.part`, kept);
    } catch {
      this.tried.delete(content);
    }
  }

  find(content = ""): string | undefined {
    const kept = join(this.folder, content);
    return isFile(kept) ? kept : undefined;
  }

  keepOnly(contents: string[]): void {
    const wanted = new Set(contents);
    this.tried.clear();
    this.bytes = 0;
    const unwanted = wanted.size > 0 ? namesIn(this.folder).filter((name) => !wanted.has(name)) : [""];
    for (const name of unwanted) fs.rmSync(join(this.folder, name), { recursive: true, force: true });
  }
}
