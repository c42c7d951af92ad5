// Gives some of the project's files another version for a moment, and puts them back whatever happens meanwhile.
//
// Before anything is swapped, the files and a journal are saved outside the project. The journal's folder is named
// after the project, so it is also the lock that keeps two loops from swapping at once.
import { hash } from "node:crypto";
import * as fs from "node:fs";
import { basename, dirname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import * as Ai from "@earendil-works/pi-ai";
import * as Pi from "@earendil-works/pi-coding-agent";
import { attempt, isOtherLivePi, Loop, oneLine, type Owner, thisPi } from "../../index.ts";
import { copyExactly, Versions } from "../changes/versions.ts";
import { announce } from "../runtime/notices.ts";
import {
  HALF_WRITTEN,
  isBelow,
  lstatOf,
  namesIn,
  privateFile,
  readJson,
  relativePath,
  removeAll,
  trueName,
  withSlashes,
  writeJson,
} from "../util/files.ts";
import { listed } from "../util/text.ts";

/** Make and Python's cache tell two versions of a file apart only by whole seconds. */
const LATER_MS = 1000;
/** A swap's time is waited for, as some build tools refuse a file from the future. It is no further ahead than this. */
const LONGEST_WAIT_MS = 3000;
const LOCK_POLL_MS = 500;

interface Journal {
  owner: Owner;
  root: string;
  /** Each file with its version before the swap and during it. The former is saved under its place in this list. */
  files: { file: string; before: string; during: string }[];
  madeFolders: string[]; // The folders that only the swap needs, the deepest first.
}

/** A file, and the copy to put in its place. Without one, the file is absent during the swap. */
export interface Replacement {
  file: string;
  copy?: string;
}

const journals = (name = ""): string => join(Pi.getAgentDir(), "sessions", "pi-loop-swaps", name);
const folderFor = (root: string): string => journals(hash("sha1", root).slice(0, 12));
const journalIn = (folder: string): Journal | undefined => readJson(join(folder, "journal"));
/** The projects whose files this process is swapping. Pi loads an extension anew for each session. */
const PROCESS = globalThis as { piLoopSwapping?: Set<string> };
const swapping = (PROCESS.piLoopSwapping ??= new Set());

/**
 * Runs `work` with the files swapped. They are back before this returns, and before an abort of `signal` does. Throws
 * if they cannot be swapped, or put back.
 */
export async function whileSwapped<Result>(
  loop: Loop,
  { root, replacements, signal }: { root: string; replacements: Replacement[]; signal: AbortSignal },
  work: (signal: AbortSignal) => Promise<Result>,
): Promise<Result> {
  while (isBusy(folderFor(root))) await sleep(LOCK_POLL_MS, undefined, { signal });
  signal.throwIfAborted();
  putBackLeft(loop, root);
  const working = new AbortController();
  const end = (): void => {
    working.abort();
    if (swapping.delete(folderFor(root))) putBackLeft(loop, root);
  };
  // If this fails, a task tries again, and holds the loop until it has worked.
  const interrupt = (): void => attempt(end);
  writeJournal(loop.ctx, root, replacements);
  swapping.add(folderFor(root));
  signal.addEventListener("abort", interrupt);
  process.once("exit", interrupt);
  try {
    for (const { file, copy } of replacements) replace(file, copy);
    await untilTimeOf(replacements, signal);
    return await work(working.signal);
  } finally {
    signal.removeEventListener("abort", interrupt);
    process.off("exit", interrupt);
    end();
    await untilTimeOf(replacements, signal);
  }
}

/** Whether a project has swapped files that no living Pi is about to put back. */
export function isLeftSwapped(root: string): boolean {
  return fs.existsSync(folderFor(root)) && !isBusy(folderFor(root));
}

/** Puts back a project's files, and tells the user of a crash and of each version that had to be kept. */
export function putBackLeft(loop: Loop, root: string): void {
  if (!isLeftSwapped(root)) return;
  const journal = journalIn(folderFor(root));
  if (!journal) return removeAll(folderFor(root));
  const crashed = !isDeepStrictEqual(identity(journal.owner), identity(thisPi(loop.ctx)));
  const kept = putBack(journal, crashed ? "changed" : "before");
  const crash = `A Pi was killed while it tried your tests in ${root}. The model's versions are back`;
  if (crashed && kept)
    announce(
      loop,
      `${crash}, except where a later change stays: ${kept.names}. Those versions are kept in ${kept.folder}`,
      "warning",
    );
  else if (crashed) announce(loop, `${crash}.`, "warning");
  else if (kept)
    announce(
      loop,
      `${kept.names} changed while your version was being tried. The model's is back, and the other is kept in ${kept.folder}`,
      "warning",
    );
}

/** As a session opens, puts back the files of every project in which a Pi was killed during a swap. */
export function hookSwaps(loop: Loop): void {
  for (const { root } of namesIn(journals()).flatMap((name) => journalIn(journals(name)) ?? [])) {
    try {
      putBackLeft(loop, root);
    } catch (error) {
      const cause = oneLine(Ai.formatThrownValue(error));
      loop.display.warn(
        `Tests in ${root} are still swapped. The model's versions are in ${folderFor(root)}. ${cause}`,
      );
    }
  }
}

const identity = ({ pid, birth, boot }: Owner): unknown[] => [pid, birth, boot];

function isBusy(folder: string): boolean {
  const journal = journalIn(folder);
  return swapping.has(folder) || Boolean(journal && isOtherLivePi(journal.owner));
}

/** The folder gets its name only once all of it is on the disk. That fails if another journal has the name. */
function writeJournal(ctx: Pi.ExtensionContext, root: string, replacements: Replacement[]): void {
  const draft = `${privateFile(ctx)}-swap`;
  removeAll(draft);
  for (const folder of [draft, journals()]) fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  try {
    const files = replacements.map(({ file, copy }, i) => {
      if (!isBelow(root, trueName(dirname(file))))
        throw new Error(`${basename(file)} lies outside the project`);
      const before = versionOf(file);
      if (!before && lstatOf(file)) throw new Error(`${basename(file)} is no longer a file`);
      if (before) saveDurably(file, join(draft, `${i}`));
      return { file, before, during: copy ? versionOf(copy) : "" };
    });
    const missing = (folder: string): string[] =>
      lstatOf(folder) ? [] : [folder, ...missing(dirname(folder))];
    const madeFolders = files
      .flatMap(({ file }) => missing(dirname(file)))
      .toSorted()
      .toReversed();
    const journal: Journal = { owner: thisPi(ctx), root, files, madeFolders };
    writeJson(join(draft, "journal"), journal, { flush: true });
    fs.renameSync(draft, folderFor(root));
  } finally {
    removeAll(draft);
  }
}

function saveDurably(file: string, to: string): void {
  const stat = fs.lstatSync(file);
  if (stat.isSymbolicLink()) return copyExactly(file, to);
  fs.writeFileSync(to, fs.readFileSync(file), { flush: true });
  fs.chmodSync(to, stat.mode);
}

/**
 * Ends a swap. Of a file that has changed meanwhile, the version that `stays` is in the project afterwards, and the
 * other is kept. It is safe to repeat.
 */
function putBack(
  { root, files, madeFolders }: Journal,
  stays: "before" | "changed",
): { names: string; folder: string } | undefined {
  const kept = join(Pi.getAgentDir(), "sessions", "pi-loop-kept", `${Date.now()}`);
  const [folder, names] = [folderFor(root), [] as string[]];
  if (!lstatOf(root)) throw new Error("The project's folder is gone.");
  for (const [i, { file, before, during }] of files.entries()) {
    const [now, saved] = [versionOf(file), before ? join(folder, `${i}`) : undefined];
    attempt(() => removeAll(join(dirname(file), HALF_WRITTEN)));
    if (now === before) continue;
    const loser = now === during ? undefined : stays === "changed" ? saved : now && file;
    if (loser) {
      const name = relativePath(root, file);
      fs.mkdirSync(dirname(join(kept, name)), { recursive: true, mode: 0o700 });
      saveDurably(loser, join(kept, name));
      names.push(name);
    }
    if (now === during || stays === "before") replace(file, saved);
  }
  for (const made of madeFolders) attempt(() => fs.rmdirSync(made));
  for (const path of [join(folder, "journal"), folder]) removeAll(path);
  return names.length > 0 ? { names: listed(names), folder: withSlashes(kept) } : undefined;
}

/** Replaces a file in one step, so that a crash leaves the one version or the other, and gives it a later time. */
function replace(file: string, copy?: string): void {
  if (!copy) return fs.rmSync(file, { force: true });
  const draft = join(dirname(file), HALF_WRITTEN);
  const time = new Date(Math.max(Date.now(), timeOf(file) + LATER_MS + 1));
  fs.mkdirSync(dirname(file), { recursive: true });
  copyExactly(copy, draft);
  fs.lutimesSync(draft, time, time);
  fs.renameSync(draft, file);
}

const timeOf = (file: string): number => attempt(() => fs.lstatSync(file).mtimeMs) ?? 0;
const versionOf = (file: string): string => new Versions("", Infinity).of(file);

function untilTimeOf(replacements: Replacement[], signal: AbortSignal): Promise<void> {
  const latest = replacements.reduce((time, { file }) => Math.max(time, timeOf(file)), 0);
  return sleep(Math.min(Math.max(0, latest - Date.now()), LONGEST_WAIT_MS), undefined, { signal });
}
