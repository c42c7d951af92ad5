// --keep-best and --protect: takes a round back, or puts protected paths back, and says so.
import { posix } from "node:path";
import { isOver, joinTruthy, oneLine } from "../../index.ts";
import { patched } from "../rounds/state.ts";
import { workIn } from "../rounds/work.ts";
import { announce } from "../runtime/notices.ts";
import { shellWord } from "../util/text.ts";
import type { Role } from "./chain.ts";
import {
  canUndo,
  type Change,
  type Entries,
  foldersAbove,
  fromBytes,
  isFolder,
  isOfFile,
  isSame,
  namesOf,
  type Snapshot,
  UNCOVERED,
} from "./entries.ts";
import { otherTraces } from "./lost.ts";
import { headMark, usersMoves } from "./moves.ts";
import { revert } from "./revert.ts";
import { RoundFiles, stillHeld } from "./round-files.ts";
import { chainOf, filesFound, REMEASURE } from "./state.ts";
import { UsersWork } from "./users-work.ts";

/** The most files that a notice names, before it gives the command that lists them all. */
const NAMED_AS_UNDONE = 8;

/** The files after an undoing, and the commit that holds them as they were before. */
interface Undone {
  after: Snapshot;
  saved?: string;
}

export class GuardedFiles extends RoundFiles {
  /** Puts the protected paths back, and finds what else the round has changed. */
  async countFiles(): Promise<void> {
    const [start, last] = await this.trees();
    const end = await this.protect(start, last);
    const files = this.snapshots.changes(start, end).filter(isOfFile);
    const paths = (changes: Change[]): string[] => changes.map(({ path }) => fromBytes(path));
    const deleted = paths(files.filter(({ to }) => !to?.id));
    Object.assign(this.patch.found, filesFound(paths(files), deleted));
  }

  /** Counts the round's changes again after its check, as what the check has written belongs to the round. */
  async recount(): Promise<void> {
    const { start, end } = await this.update("round", true);
    await this.protect(start, end);
  }

  /** Takes a snapshot before the tool calls with which the model answers a message of the user's. */
  async beforeAnswer(): Promise<void> {
    const { snapshots, state } = this;
    const now = state.tree ? await snapshots.take((await this.trees())[0]) : await snapshots.begin(state);
    if (!state.tree) await this.noteEditsSinceLastRound(now);
    Object.assign(this.patch, { beforeAnswer: now.name, answerMark: await headMark(this.repository) });
  }

  /** Puts back what the tool calls of such an answer have done to protected paths. */
  async guardAnswer(): Promise<void> {
    const { snapshots, state, repository } = this;
    if (!snapshots.has(state.beforeAnswer)) return;
    const first = await snapshots.load(state.beforeAnswer);
    const now = await snapshots.take(first);
    const work = new UsersWork(repository, first.entries, now.entries);
    await this.addMoves(work, (await usersMoves(repository, state.answerMark)).moves);
    const entries = work.finish(first.entries);
    const before = entries ? await snapshots.save(entries) : first;
    const changes = await this.protectedAmong(snapshots.changes(before, now));
    if (changes.length === 0) return;
    const after = await this.putBack(before, changes, "In answer to you, the model");
    await this.chain.add(after, "passing", "After protected paths were put back");
    this.patch.answerPutBack = {
      names: namesOf(changes),
      round: state.iteration + (state.open && !isOver(state.outcome) ? 0 : 1),
    };
  }

  /**
   * Makes the files what they were at the start or the end of the round. In case of a crash, it first stores that they
   * may be in between.
   */
  async turnTo(side: "start" | "end"): Promise<void> {
    const { store } = this.loop;
    const [start, end] = await this.trees();
    store.update((state) => patched(state, { found: { aside: true } }));
    store.save();
    const paths = new Set(this.snapshots.changes(start, end).map(({ path }) => path));
    const now = await this.snapshots.take(start);
    const wanted = side === "start" ? start : await this.withUsersMoves(end, now);
    const changes = this.snapshots.changes(wanted, now).filter(({ path }) => paths.has(path));
    const subject = `Before ${this.round} was ${side === "start" ? "set aside" : "brought back"}`;
    await this.undo(start, now, changes, ["passing", subject]);
    if (side === "end") this.patch.found.aside = undefined;
  }

  /** The round's end with the user's moves of HEAD merged in. They may have pulled while the round's work was set aside. */
  private async withUsersMoves(end: Snapshot, now: Snapshot): Promise<Pick<Snapshot, "entries">> {
    const work = new UsersWork(this.repository, end.entries, now.entries);
    const { moves } = await usersMoves(this.repository, this.state.headMark);
    await this.addMoves(
      work,
      moves.filter(({ kind }) => kind === "checkout"),
    );
    return { entries: work.finish(end.entries) ?? end.entries };
  }

  async takeBack(): Promise<void> {
    const [first, last] = await this.trees();
    const { start, end } = await this.resume(true);
    const changes = this.snapshots.changes(start, end);
    const { after, saved } = await this.undo(start, end, changes, [
      "passing",
      `Before ${this.round} was taken back`,
    ]);
    await this.chain.add(after, "files", `After ${this.round} was taken back`);
    await this.chain.pin();
    // The round's own changes, so that a take-back which a crash has interrupted reports the same.
    const work = this.snapshots.changes(first, last).filter(isOfFile);
    const stays = ({ path }: Change): boolean => !isSame(after.entries.get(path), start.entries.get(path));
    const [left, undone] = [work.filter(stays), work.filter((change) => !stays(change))];
    if (left.some(({ from, to }) => (to ?? from)?.gap === UNCOVERED.repository))
      Object.assign(this.patch, REMEASURE);
    const traces = await otherTraces(this.snapshots, changes, this.round);
    this.name(traces);
    Object.assign(this.patch.found, {
      takenBack: true,
      intact: undone.length === 0 || undefined,
      left:
        joinTruthy(", ", this.state.found.left, namesOf(left), ...Object.keys(traces).map(fromBytes)) ||
        undefined,
    });
    if (undone.length > 0)
      await this.reportTakeBack(undone, { after, saved: this.state.found.commit ?? saved });
  }

  private async protect(start: Snapshot, end: Snapshot): Promise<Snapshot> {
    const { options, iteration, found } = this.state;
    const files = options.protect ? await this.protectedAmong(this.snapshots.changes(start, end)) : [];
    if (files.length === 0) return end;
    const after = await this.putBack(start, files, `Round ${iteration}`);
    await this.keep(start, after);
    await this.findHeld(files, after);
    this.patch.found.putBack = joinTruthy(", ", found.putBack, namesOf(files));
    return after;
  }

  private async putBack(start: Snapshot, files: Change[], who: string): Promise<Snapshot> {
    // The files may have changed since, if an earlier try has failed.
    const now = await this.snapshots.take(start);
    const paths = new Set(files.flatMap(({ path }) => [...foldersAbove(path), path]));
    const changes = this.snapshots.changes(start, now).filter(({ path }) => paths.has(path));
    const undone = await this.undo(start, now, changes, [
      "put-back",
      `Before ${this.round}'s protected paths were put back`,
    ]);
    const stuck = changes.filter((change) => !canUndo(change));
    const why = stuck[0]?.to?.gap ?? stuck[0]?.from?.gap ?? "it was moved here from elsewhere";
    if (stuck.length > 0) throw new Error(`${namesOf(stuck)} is protected and cannot be put back: ${why}.`);
    const text = `${who} changed protected paths, which were put back: ${this.wayBack(files, undone)}`;
    announce(this.loop, text, "warning");
    return undone.after;
  }

  /**
   * Undoes these changes in the files. Nothing is overwritten before it is in the chain, and nothing counts as undone
   * before a new snapshot shows that it is.
   */
  private async undo(
    start: Snapshot,
    now: Snapshot,
    all: Change[],
    [role, subject]: [Role, string],
  ): Promise<Undone> {
    const changes = all.filter(canUndo);
    if (changes.length === 0) return { after: now };
    const saved = await this.chain.add(now, role, subject);
    this.name(await revert(this.repository, now.entries, changes));
    const after = await this.snapshots.take(start);
    // A new folder stays if it holds an ignored file.
    const wrong = changes.filter(
      ({ path, from }) =>
        !isSame(from, after.entries.get(path)) && (from || !isFolder(after.entries.get(path))),
    );
    if (wrong.length > 0)
      throw new Error(`${namesOf(wrong)} could not be put back. Is a process still writing there?`);
    return { after, saved };
  }

  /** Finds which of the undone versions HEAD or the index has taken up. Gives the index as the round began. */
  private async findHeld(undone: Change[], after: Snapshot): Promise<Entries | undefined> {
    const [before, now] = [await this.snapshots.heldAtStart(), await this.held()];
    const { brought = {} } = await this.snapshots.originOf();
    const versions = undone.flatMap(({ path }) =>
      now.flatMap((files, i) => {
        const id = files.get(path)?.id ?? "";
        return id === (before[i]?.get(path)?.id ?? "") || id === brought[path] ? [] : [[path, id]];
      }),
    );
    const added = stillHeld(Object.fromEntries(versions), now, after);
    this.patch.strays = stillHeld({ ...this.state.strays, ...added }, now, after);
    if (Object.keys(added).length > 0) this.patch.found.strayed = true;
    return before[1];
  }

  /** Names the files, and says how to get one back. Those that were there before come first, and of each kind those that no call has named. */
  private wayBack(undone: Change[], { after, saved }: Undone): string {
    const [round] = this.loop.store.rounds(1);
    const calls = round ? workIn(round).calls : [];
    const words = new Set(
      calls.flatMap(({ args }) => `${String(args.path)} ${String(args.command)}`.split(/[\s"'/;&|<>()=]+/)),
    );
    const isNamed = (path: string): number =>
      Number(
        posix
          .basename(path)
          .split(" ")
          .every((word) => words.has(word)),
      );
    const rank = ({ path, from }: Change): number => (from ? 0 : 2) + isNamed(fromBytes(path));
    const paths = undone.toSorted((a, b) => rank(a) - rank(b)).map(({ path }) => fromBytes(path));
    const names = paths
      .slice(0, NAMED_AS_UNDONE)
      .map((path) => oneLine(path))
      .join(", ");
    const [source, more] = [saved?.slice(0, 10) ?? `${chainOf(this.state)}~`, paths.length - NAMED_AS_UNDONE];
    const rest =
      more > 0
        ? ` and ${more} more. To list all:\n  git diff-tree -r --name-only ${source} ${after.tree.slice(0, 10)}\n`
        : ". ";
    return joinTruthy(
      "\n",
      `${names}${rest}To get a file back:\n  git restore --source=${source} :/FILE`,
      ...this.overlapLines(undone),
    );
  }

  /** Tells the user which of their edits have gone back with the round's, and how to get them. Each is named once. */
  private overlapLines(undone: Change[]): string[] {
    const all = Object.entries(this.patch.overlaps ?? this.state.overlaps);
    const gone = all.filter(([path]) => undone.some((change) => change.path === path));
    this.patch.overlaps = Object.fromEntries(all.filter((overlap) => !gone.includes(overlap)));
    return [...Map.groupBy(gone, ([, commit]) => commit)].map(([commit, overlaps]) => {
      const paths = overlaps.map(([path]) => fromBytes(path));
      const restore = `git restore --source=${commit.slice(0, 10)} ${paths.length > 1 ? ":/FILE" : shellWord(`:/${paths[0]}`)}`;
      return `An edit of yours in ${paths.map((path) => oneLine(path)).join(", ")} overlapped the round's, and went back with it. To get your version:\n  ${restore}`;
    });
  }

  /** Tells the user what a take-back has changed, and what it has left in HEAD and the index. */
  private async reportTakeBack(undone: Change[], result: Undone): Promise<void> {
    const { iteration, hinted, firstCommit, found } = this.state;
    const staged = await this.findHeld(undone, result.after);
    const untracked = hinted ? [] : undone.filter(({ path, from }) => from && !staged?.has(path));
    const old = untracked.length > 0 && firstCommit ? await this.repository.files(firstCommit) : undefined;
    const users = namesOf(untracked.filter(({ path }) => old?.has(path)));
    if (users) this.patch.hinted = true;
    const what = found.files ? `Round ${iteration}` : `What changed during the check of round ${iteration}`;
    const text = joinTruthy(
      "\n",
      `${what} was taken back: ${this.wayBack(undone, result)}`,
      this.patch.found.left && `This could not be taken back: ${this.patch.found.left}.`,
      users &&
        `${users} was there before the loop, and is untracked. To exempt such a file, add it to .git/info/exclude.`,
      this.patch.found.strayed && "HEAD or the index still holds that work. The model is told so.",
    );
    announce(this.loop, text);
  }
}
