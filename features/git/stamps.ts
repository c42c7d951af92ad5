// Finds what has changed in the project without checkpoints, and without git if need be.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { setImmediate as nextTick } from "node:timers/promises";
import * as Pi from "@earendil-works/pi-coding-agent";
import { peek, PROGRESS_FILE } from "../files.ts";
import { fieldsOf, fromBytes, toBytes } from "./entries.ts";
import { isOwnOutput, lstatOf, piFiles, REBUILT } from "./ignored.ts";
import { runGit } from "./repository.ts";
import { FILES_PER_TICK } from "./scan.ts";

const FILES_WITHOUT_GIT = 20_000;
/** Bytes that are read of one file, and in one look at all. */
const HASHED_BYTES = { each: 262_144, all: 200_000_000 };

/** A file's size and times, and a hash that stands while they do. A large file has the former twice. */
export interface Stamp {
  stamp: string;
  content: string;
}
export type Stamps = Map<string, Stamp>;

/** All that git does not ignore, but for the progress file and Pi's own. */
export async function projectFiles(ctx: Pi.ExtensionContext): Promise<string[]> {
  const { cwd } = ctx;
  const isPrivate = piFiles(cwd, ctx);
  const listing = await runGit(["ls-files", "-z", "-co", "--exclude-standard"], { cwd }).catch(() => "");
  const paths = listing ? fieldsOf(listing) : walk(cwd);
  return paths.filter((path) => path !== PROGRESS_FILE && !isPrivate(path)).map(fromBytes);
}

/** Looks at the working tree without writing anything, not even to git. */
export async function stampFiles(ctx: Pi.ExtensionContext, known?: Stamps): Promise<Stamps> {
  const { cwd } = ctx;
  const result: Stamps = new Map();
  let left = HASHED_BYTES.all;
  for (const [i, name] of (await projectFiles(ctx)).entries()) {
    if (i % FILES_PER_TICK === 0) await nextTick();
    const stat = lstatOf(join(cwd, name));
    if (typeof stat !== "object" || stat.isDirectory() || isOwnOutput(stat)) continue;
    const stamp = `${stat.size} ${stat.mtimeMs} ${stat.ctimeMs}`;
    const before = known?.get(name);
    const read = (): string => hash("sha1", peek(join(cwd, name), "start", stat.size)) + stat.mode;
    if (before?.stamp === stamp) result.set(name, before);
    else
      result.set(name, {
        stamp,
        content: stat.isFile() && stat.size <= HASHED_BYTES.each && (left -= stat.size) > 0 ? read() : stamp,
      });
  }
  return result;
}

function walk(cwd: string): string[] {
  const [files, folders] = [[] as string[], [""]];
  for (const folder of folders) {
    if (files.length + folders.length > FILES_WITHOUT_GIT) break;
    try {
      for (const entry of fs.readdirSync(join(cwd, folder), { withFileTypes: true })) {
        if (!entry.isDirectory()) files.push(toBytes(folder + entry.name));
        else if (!entry.name.startsWith(".") && !REBUILT.test(entry.name))
          folders.push(`${folder}${entry.name}/`);
      }
    } catch {
      // A folder that cannot be read holds nothing that the model could have changed.
    }
  }
  return files;
}

export function changedBetween(before: Stamps, after: Stamps, by: "content" | "stamp" = "content"): string[] {
  const names = new Set([...before.keys(), ...after.keys()]);
  return [...names].filter((name) => before.get(name)?.[by] !== after.get(name)?.[by]);
}
