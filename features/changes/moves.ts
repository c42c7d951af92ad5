// Tells the user's moves of HEAD from the model's, by git's own trace of the processes that tools and checks start.
import * as fs from "node:fs";
import { join } from "node:path";
import { type Static, Type } from "typebox";
import { attempt, fromJson, realPath, statOf, Text } from "../../index.ts";
import { namesIn, peek, removeAll } from "../util/files.ts";
import { fieldsOf, fromBytes, runGit } from "../util/git.ts";

/** The most entries of the reflog that are read. After more moves than that, none is taken for the user's. */
const MOST_MOVES = 1000;
/** The time that a shell command of the user's gets to start without the trace. */
const USERS_START_MS = 500;
/** An empty file among the traces. If it is gone, traces may be gone too. Git's own names sort after it. */
const WITNESS = "0";

/** How far the reflog and the trace have been read: the newest line of the one, and the newest file of the other. */
export const HeadMark = Type.Object({ reflog: Text, trace: Text });
export type HeadMark = Static<typeof HeadMark>;

/**
 * A move of HEAD that the trace does not show to be the model's. A commit or a reset may leave the files as they are.
 * Any other move counts as a checkout, in which git has written them.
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

interface TraceEvent {
  event?: string;
  name?: string;
  worktree?: string;
}

/** The moves of HEAD in the working tree that the loop's folder is in. */
export class HeadMoves {
  readonly root: string;
  private readonly gitFolder: string;
  private readonly traces: string;
  /** The reflog's newest line, which holds while its file keeps this size and time. */
  private newest?: { stamp: string; line: string };
  /** While git is being traced: what the user had in the variable. */
  private tracing?: { usersValue?: string };

  private constructor([root = "", gitFolder = ""]: string[], session: string) {
    this.root = realPath(root);
    this.gitFolder = gitFolder;
    this.traces = join(gitFolder, `pi-loop-trace-${session}`);
  }

  static async open(cwd: string, session: string): Promise<HeadMoves> {
    const found = await runGit(["rev-parse", "--show-toplevel", "--absolute-git-dir"], { cwd });
    return new HeadMoves(fromBytes(found).split("\n"), session);
  }

  /** The moves since a mark, oldest first, and the mark for next time. Unless the trace `isWhole`, they may be the model's. */
  async since(since: HeadMark | null): Promise<{ moves: Move[]; isWhole: boolean; mark: HeadMark }> {
    // Git begins the name of each trace with the time.
    const mark = { reflog: await this.newestLine(), trace: namesIn(this.traces).toSorted().at(-1) ?? "" };
    const moves: Move[] = [];
    if (!since || since.reflog === mark.reflog) return { moves, isWhole: true, mark };
    const lines = await this.reflog(MOST_MOVES);
    const { commands, isWhole } = this.tracedSince(since);
    const count = since.reflog ? lines.indexOf(since.reflog) : lines.length;
    for (let i = count - 1; i >= 0; i--) {
      const [, to = "", initial, verb = ""] = /^(\w+) \S+ (initial )?([\w-]*)/.exec(lines[i] ?? "") ?? [];
      const from = lines[i + 1]?.split(" ")[0] ?? "";
      const isModels = WRITTEN_BY[verb]?.some((command) => commands.has(command)) ?? commands.size > 0;
      if (isModels || !(from || initial || lines[i]?.includes("(initial)"))) continue;
      const kind = verb === "commit" ? verb : verb === "reset" || !WRITTEN_BY[verb] ? "reset" : "checkout";
      const last = moves.at(-1);
      // A rebase makes many moves, and only their sum is what it brings.
      if (kind === "checkout" && last?.kind === kind && last.to === from) last.to = to;
      else moves.push({ kind, from, to });
    }
    return { moves, isWhole, mark: { ...mark, reflog: lines[0] ?? "" } };
  }

  /** The absolute paths of the files that a move has changed, and that are still as HEAD has them. */
  async broughtBy({ from, to }: Move): Promise<string[]> {
    const list = async (...args: string[]): Promise<string[]> =>
      fieldsOf(await runGit([...args, "-z", "--name-only"], { cwd: this.root }));
    const moved = await (from ? list("diff-tree", "-r", from, to) : list("ls-tree", "-r", to));
    const changedSince = new Set(await list("diff-index", "HEAD"));
    return moved.filter((path) => !changedSince.has(path)).map((path) => join(this.root, fromBytes(path)));
  }

  /** Has git trace the processes that are started from now on, by a variable that they inherit. */
  beginTrace(): void {
    // The folders above are never made: a .git that has been moved away must find its place free.
    attempt(() => fs.mkdirSync(this.traces, { mode: 0o700 }));
    attempt(() => fs.writeFileSync(join(this.traces, WITNESS), ""));
    this.tracing ??= { usersValue: process.env.GIT_TRACE2_EVENT };
    process.env.GIT_TRACE2_EVENT = this.traces;
  }

  endTrace(): void {
    this.restoreVariable();
    this.tracing = undefined;
  }

  /**
   * Lifts the trace for a moment. A command that the user types after `!` inherits the same environment, and must not
   * pass for the model's.
   */
  spareUsersCommand(): void {
    this.restoreVariable();
    setTimeout(() => this.tracing && this.beginTrace(), USERS_START_MS).unref();
  }

  /** Deletes the traces up to a mark, which have all been read. */
  clearTraces(mark: HeadMark | null): void {
    const read = namesIn(this.traces).filter((name) => name !== WITNESS && name <= (mark?.trace ?? ""));
    for (const name of read) void fs.promises.unlink(join(this.traces, name)).catch(() => {});
  }

  forget(): void {
    removeAll(this.traces);
  }

  private restoreVariable(): void {
    if (!this.tracing) return;
    if (this.tracing.usersValue === undefined) delete process.env.GIT_TRACE2_EVENT;
    else process.env.GIT_TRACE2_EVENT = this.tracing.usersValue;
  }

  private async reflog(count: number): Promise<string[]> {
    const format = ["--no-show-signature", "--date=unix", "--format=%H %gd %gs"];
    const call = { cwd: this.root, env: { GIT_DIR: this.gitFolder } };
    const log = await runGit(["log", "-g", `-${count}`, ...format, "HEAD", "--"], call).catch(() => "");
    return log.split("\n").filter(Boolean);
  }

  private async newestLine(): Promise<string> {
    const stat = statOf(join(this.gitFolder, "logs/HEAD"));
    const stamp = `${stat?.size} ${stat?.mtimeMs}`;
    if (!stat || stamp !== this.newest?.stamp || !this.newest.line)
      this.newest = { stamp, line: (await this.reflog(1))[0] ?? "" };
    return this.newest.line;
  }

  /** The git commands that traced processes have run in this working tree, unless they only touched named paths. */
  private tracedSince({ trace }: HeadMark): { commands: Set<string>; isWhole: boolean } {
    const [names, commands] = [namesIn(this.traces), new Set<string>()];
    let isWhole = names.includes(WITNESS);
    for (const file of names.filter((name) => name > trace && name !== WITNESS)) {
      const lines = peek(join(this.traces, file), "start", Infinity).toString().split("\n");
      const events = lines.flatMap((line) => (fromJson(line) as TraceEvent | undefined) ?? []);
      const first = (kind: string): TraceEvent | undefined => events.find(({ event }) => event === kind);
      const [command, tree] = [first("cmd_name")?.name, first("def_repo")?.worktree];
      if (!(command && tree) && !first("atexit")) isWhole = false;
      if (command && tree && realPath(tree) === this.root && first("cmd_mode")?.name !== "path")
        commands.add(command);
    }
    return { commands, isWhole };
  }
}
