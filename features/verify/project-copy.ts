// A temporary copy of the project, in which a check can be run without touching the user's files.
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, isAbsolute, join, relative } from "node:path";
import { attempt, realPath, statOf } from "../../index.ts";
import { isBelow, trueName } from "../util/files.ts";

const PREFIX = "pi-loop-copy-";
const MOST_GIGABYTES = 20;

const remove = (folder: string): Promise<void> =>
  fs.promises.rm(folder, { recursive: true, force: true, maxRetries: 3 });

/** A check may leave folders that even their owner cannot write to, as Go's cache does. */
async function removeAll(folder: string): Promise<void> {
  try {
    await remove(folder);
  } catch {
    for (const entry of await fs.promises.readdir(folder, { recursive: true, withFileTypes: true })) {
      if (entry.isDirectory()) await fs.promises.chmod(join(entry.parentPath, entry.name), 0o700);
    }
    await remove(folder);
  }
}

/** Copies all but `.git`, lets `use` work in the copy, and deletes it. Only the user can read it, as it may hold secrets. */
export async function withCopy<Result>(
  root: string,
  signal: AbortSignal,
  use: (copy: string) => Promise<Result>,
): Promise<Result> {
  const folder = realPath(await fs.promises.mkdtemp(join(tmpdir(), `${PREFIX}${process.pid}-`)));
  const atExit = (): void => fs.rmSync(folder, { recursive: true, force: true });
  process.once("exit", atExit);
  try {
    const copy = join(folder, basename(root));
    await copyProject(root, copy, signal);
    return await use(copy);
  } finally {
    await removeAll(folder).catch(() => {});
    process.off("exit", atExit);
  }
}

/** Ignored folders are copied too: through a link, `npm ci` would empty the real node_modules. */
async function copyProject(root: string, copy: string, signal: AbortSignal): Promise<void> {
  let bytes = 0;
  const filter = (source: string, target: string): boolean => {
    signal.throwIfAborted();
    const stat = fs.lstatSync(source, { throwIfNoEntry: false });
    if (!stat || basename(source) === ".git") return false;
    if ((bytes += stat.size) > MOST_GIGABYTES * 1e9)
      throw new Error(`the project is over ${MOST_GIGABYTES} GB`);
    if (!stat.isSymbolicLink()) return stat.isFile() || stat.isDirectory();
    if (!isAbsolute(fs.readlinkSync(source)) || !isBelow(root, realPath(source))) return true;
    // Such a link would lead back into the user's files.
    fs.symlinkSync(join(copy, relative(root, realPath(source))), target, "junction");
    return false;
  };
  const exactly = { verbatimSymlinks: true, preserveTimestamps: true, mode: fs.constants.COPYFILE_FICLONE };
  await fs.promises.cp(root, copy, { recursive: true, filter, ...exactly });
}

/** Gives a file of the copy the bytes of `source`, or deletes it if there is none. It never writes through a link. */
export function replaceInCopy(copy: string, file: string, source?: string): void {
  if (!isBelow(copy, trueName(dirname(file)))) throw new Error(`${basename(file)} lies outside the project`);
  fs.rmSync(file, { recursive: true, force: true });
  if (!source) return;
  fs.mkdirSync(dirname(file), { recursive: true });
  fs.copyFileSync(source, file);
  // Build tools and Python's cache go by this time.
  fs.utimesSync(file, new Date(), new Date());
}

/** Deletes the copies that a killed Pi of this user has left. */
export async function sweepCopies(): Promise<void> {
  for (const name of await fs.promises.readdir(tmpdir()).catch(() => [])) {
    const [pid, folder] = [Number(name.startsWith(PREFIX) && name.split("-").at(-2)), join(tmpdir(), name)];
    const isMine = pid && statOf(folder)?.uid === (process.getuid?.() ?? 0);
    if (isMine && !attempt(() => process.kill(pid, 0))) await removeAll(folder).catch(() => {});
  }
}
