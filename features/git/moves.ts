// Tells the user's moves of HEAD from the model's, by git's own trace of the processes that tools and checks start.
import * as fs from "node:fs";
import { join } from "node:path";
import { type Static, Type } from "typebox";
import { realPath, Text } from "../../index.ts";
import { namesIn, peek } from "../util/files.ts";
import { differences } from "./entries.ts";
import { Repository } from "./repository.ts";

/** The most entries of the reflog that are read. After more moves than that, none is taken for the user's. */
const MOST_MOVES = 1000;
/** Only the start of a trace is read, as that is where a process names its working tree and its command. */
const TRACE_BYTES = 65_536;
/** The time that a shell command of the user's gets to start without the trace. */
const USERS_START_MS = 500;

/** How far the reflog and the trace have been read: the newest line of the one, and the newest file of the other. */
export const HeadMark = Type.Object({ reflog: Text, trace: Text });
export type HeadMark = Static<typeof HeadMark>;

/**
 * A move of HEAD. A commit or a reset may leave the files as they are. Any other move counts as a checkout, in which
 * git has written them.
 */
export interface Move {
  kind: "checkout" | "commit" | "reset";
  from: string; // Empty before the first commit.
  to: string;
}

/** For each verb of the reflog, the git commands that write it. */
const WRITTEN_BY: Record<string, string[]> = {
  commit: ["commit", "merge", "rebase", "cherry-pick", "revert"],
  checkout: ["checkout", "switch", "bisect", "rebase"],
  reset: ["reset"],
  pull: ["pull"],
  merge: ["merge"],
  rebase: ["rebase"],
  "cherry-pick": ["cherry-pick"],
  revert: ["revert"],
  am: ["am"],
};

const traceFolder = (repository: Repository): string => join(repository.folder, TRACE_FOLDER);
export const TRACE_FOLDER = "trace";

async function reflog(repository: Repository, count: number): Promise<string[]> {
  const args = [
    "log",
    "-g",
    `-${count}`,
    "--no-show-signature",
    "--date=unix",
    "--format=%H %gd %gs",
    "HEAD",
    "--",
  ];
  return (await repository.line(args).catch(() => "")).split("\n").filter(Boolean);
}

export async function headMark(repository: Repository): Promise<HeadMark> {
  const [newest = ""] = await reflog(repository, 1);
  // Git begins the name of each trace with the time.
  return { reflog: newest, trace: namesIn(traceFolder(repository)).toSorted().at(-1) ?? "" };
}

/** The git commands that traced processes have run in this working tree since the mark. */
function tracedCommands(repository: Repository, since: HeadMark): Set<string> {
  const [folder, root] = [traceFolder(repository), realPath(repository.root)];
  const commands = new Set<string>();
  for (const name of namesIn(folder).filter((each) => each > since.trace)) {
    const trace = peek(join(folder, name), "start", TRACE_BYTES).toString();
    const trees = Array.from(trace.matchAll(/(?:^| )worktree (.+)$/gm), ([, path = ""]) => realPath(path));
    if (!trees.includes(root)) continue;
    for (const [, command = ""] of trace.matchAll(/(?:^| )cmd_name (\S+)/gm)) commands.add(command);
  }
  return commands;
}

/**
 * The user's moves of HEAD since a mark, oldest first, and the mark for next time. A move of unknown origin counts as
 * the model's.
 */
export async function usersMoves(
  repository: Repository,
  since: HeadMark | null,
): Promise<{ moves: Move[]; mark: HeadMark }> {
  const mark = await headMark(repository);
  const moves: Move[] = [];
  if (!since || since.reflog === mark.reflog) return { moves, mark };
  const lines = await reflog(repository, MOST_MOVES);
  const traced = tracedCommands(repository, since);
  const count = since.reflog ? lines.indexOf(since.reflog) : lines.length;
  for (let i = count - 1; i >= 0; i--) {
    const [, to = "", initial, verb = ""] = /^(\w+) \S+ (initial )?([\w-]*)/.exec(lines[i] ?? "") ?? [];
    const from = lines[i + 1]?.split(" ")[0] ?? "";
    const isModels = WRITTEN_BY[verb]?.some((command) => traced.has(command)) ?? traced.size > 0;
    if (isModels || !(from || initial || lines[i]?.includes("(initial)"))) continue;
    const kind = verb === "commit" ? verb : verb === "reset" || !WRITTEN_BY[verb] ? "reset" : "checkout";
    const last = moves.at(-1);
    // A rebase makes many moves, and only their sum is what it brings.
    if (kind === "checkout" && last?.kind === kind && last.to === from) last.to = to;
    else moves.push({ kind, from, to });
  }
  return { moves, mark: { ...mark, reflog: lines[0] ?? "" } };
}

/** Sets and restores the variable GIT_TRACE2 of this process, which the model's tools and the check inherit. */
export class GitTrace {
  private active?: { folder: string; usersValue?: string };

  begin(repository: Repository): void {
    const folder = repository.privatePath(TRACE_FOLDER);
    if (!fs.existsSync(folder)) fs.mkdirSync(folder, { mode: 0o700 });
    this.active ??= { folder, usersValue: process.env.GIT_TRACE2 };
    process.env.GIT_TRACE2 = folder;
  }

  end(): void {
    this.restore();
    this.active = undefined;
  }

  /**
   * Lifts the trace for a moment. A command that the user types after `!` inherits the same environment, and must not
   * pass for the model's.
   */
  spareUsersCommand(): void {
    this.restore();
    setTimeout(() => {
      if (this.active) process.env.GIT_TRACE2 = this.active.folder;
    }, USERS_START_MS).unref();
  }

  private restore(): void {
    if (!this.active) return;
    if (this.active.usersValue === undefined) delete process.env.GIT_TRACE2;
    else process.env.GIT_TRACE2 = this.active.usersValue;
  }
}

/** Deletes the trace. Once a round is judged, all that it holds has been read. */
export function clearTrace(repository: Repository): void {
  const folder = traceFolder(repository);
  for (const name of namesIn(folder)) void fs.promises.unlink(join(folder, name)).catch(() => {});
}

/** The paths, from the loop's folder, that the user's checkouts since a mark have written and nothing has changed since. */
export async function checkedOutSince(repository: Repository, since: HeadMark): Promise<string[]> {
  const moves = (await usersMoves(repository, since)).moves.filter(({ kind }) => kind === "checkout");
  if (moves.length === 0) return [];
  const changed = new Set(await repository.differingFrom("HEAD"));
  const paths: string[] = [];
  for (const { from, to } of moves) {
    for (const { path } of differences(await repository.files(from), await repository.files(to))) {
      if (!changed.has(path)) paths.push(repository.fromCwd(path));
    }
  }
  return paths;
}
