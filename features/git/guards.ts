// --keep-best takes a round back, and --protect puts paths back: both give files their bytes from the snapshot `start`,
// which holds everything but the round's work. Nothing is overwritten before it is in the chain, and nothing is called
// undone before a new snapshot shows that it is.
import { posix } from "node:path";
import { isOver, joinTruthy, oneLine } from "../../index.ts";
import { patched } from "../rounds/state.ts";
import { workIn } from "../rounds/work.ts";
import { announce } from "../runtime/notices.ts";
import { fromBytes } from "../util/git.ts";
import { someOf } from "../util/text.ts";
import type { Role } from "./chain.ts";
import {
  canUndo,
  type Change,
  type Entries,
  foldersAbove,
  isBlob,
  isFolder,
  isOfFile,
  isSame,
  type Snapshot,
  UNCOVERED,
} from "./entries.ts";
import { otherTraces } from "./lost.ts";
import { revert } from "./revert.ts";
import { RoundFiles, stillHeld } from "./round-files.ts";
import { chainOf, filesFound, REMEASURE, REMEMBERED_PATHS } from "./state.ts";
import { UsersWork } from "./users-work.ts";
import { restoreCommand } from "./words.ts";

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
    const [first, last] = await this.trees();
    const start = await this.snapshots.withSparseFiles(first, last);
    if (start !== first) await this.keep(start, last);
    const end = await this.protect(start, last);
    const files = this.snapshots.changes(start, end).filter(isOfFile);
    const named = files.map(({ path, to }) => ({ path: this.repository.fromCwd(path), deleted: !to?.id }));
    Object.assign(this.patch.found, filesFound(named));
  }

  /** Puts the protected paths back once more after the round's check, since what that has written is the round's. */
  async afterCheck(): Promise<void> {
    const { start, end } = await this.look("loop");
    await this.protect(start, end);
  }

  /** Takes a snapshot before the tool calls with which the model answers a message of the user's. */
  async beforeAnswer(): Promise<void> {
    const { snapshots, state } = this;
    const now = state.tree ? await snapshots.take((await this.trees())[0]) : await snapshots.begin(state);
    this.patch.beforeAnswer = now.name;
  }

  /** Puts back what the tool calls of such an answer have done to protected paths. */
  async guardAnswer(): Promise<void> {
    const { snapshots, state, repository } = this;
    if (!snapshots.has(state.beforeAnswer)) return;
    const first = await snapshots.load(state.beforeAnswer);
    const now = await snapshots.take(first);
    const work = new UsersWork(repository, first.entries, now.entries);
    await this.addMoves(work, (await this.record.verdict(state)).moves);
    const entries = work.finish(first.entries);
    const before = entries ? await snapshots.save(entries) : first;
    const changes = await this.protectedAmong(snapshots.changes(before, now));
    if (changes.length === 0) return;
    const after = await this.putBack(before, changes, "In answer to you, the model");
    await this.chain.add(after, "passing", "After protected paths were put back");
    this.patch.answerPutBack = {
      names: this.repository.namesOf(changes),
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
    const { moves } = await this.record.verdict(this.state);
    await this.addMoves(
      work,
      moves.filter(({ kind }) => kind === "checkout"),
    );
    return { entries: work.finish(end.entries) ?? end.entries };
  }

  async takeBack(): Promise<void> {
    const [first, last] = await this.trees();
    const { start, end } = await this.look();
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
        joinTruthy(
          ", ",
          this.state.found.left,
          this.repository.namesOf(left),
          ...Object.keys(traces).map(fromBytes),
        ) || undefined,
    });
    await this.record.undone(this.pathsOf(undone));
    if (undone.length > 0)
      await this.reportTakeBack(undone, { after, saved: this.state.found.commit?.slice(0, 10) ?? saved });
  }

  private async protect(start: Snapshot, end: Snapshot): Promise<Snapshot> {
    const { options, iteration, found } = this.state;
    const files = options.protect ? await this.protectedAmong(this.snapshots.changes(start, end)) : [];
    if (files.length === 0) return end;
    const after = await this.putBack(start, files, `Round ${iteration}`);
    await this.keep(start, after);
    await this.findHeld(files, after);
    this.patch.found.putBack = joinTruthy(", ", found.putBack, this.repository.namesOf(files));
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
    if (stuck.length > 0)
      throw new Error(`${this.repository.namesOf(stuck)} is protected and cannot be put back: ${why}.`);
    await this.record.undone(this.pathsOf(changes));
    const text = `${who} changed protected paths, which were put back: ${this.wayBack(files, undone)}`;
    announce(this.loop, text, "warning");
    return undone.after;
  }

  /** Undoes these changes in the files. */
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
    await this.record.noteOnly(this.state, this.pathsOf(changes), "loop");
    // A new folder stays if it holds an ignored file.
    const wrong = changes.filter(
      ({ path, from }) =>
        !isSame(from, after.entries.get(path)) && (from || !isFolder(after.entries.get(path))),
    );
    if (wrong.length > 0)
      throw new Error(
        `${this.repository.namesOf(wrong)} could not be put back. Is a process still writing there?`,
      );
    return { after, saved: saved.slice(0, 10) };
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

  /** Splits changes into those whose file a call of the round has named, and the others, which may be the user's. */
  private byNaming(changes: Change[]): { named: Change[]; unnamed: Change[] } {
    const [round] = this.loop.store.rounds(1);
    const calls = round ? workIn(round).calls : [];
    const words = new Set(
      calls.flatMap(({ args }) => `${String(args.path)} ${String(args.command)}`.split(/[\s"'/;&|<>()=]+/)),
    );
    const isNamed = ({ path }: Change): boolean =>
      posix
        .basename(fromBytes(path))
        .split(" ")
        .every((word) => words.has(word));
    return { named: changes.filter(isNamed), unnamed: changes.filter((change) => !isNamed(change)) };
  }

  /** Names the files, and says how to get one back. Those that were there before come first. */
  private wayBack(undone: Change[], { after, saved = `${chainOf(this.state)}~` }: Undone): string {
    const { named, unnamed } = this.byNaming(undone);
    const paths = this.pathsOf([...unnamed, ...named].toSorted((a, b) => Number(!a.from) - Number(!b.from)));
    const listAll = `git diff-tree -r --name-only ${saved} ${after.tree.slice(0, 10)}`;
    const rest = paths.length > NAMED_AS_UNDONE ? `. To list all:\n  ${listAll}\n` : ". ";
    return joinTruthy(
      "\n",
      `${someOf(paths, NAMED_AS_UNDONE)}${rest}To get a file back:\n  ${restoreCommand(saved)}`,
      ...this.overlapLines(undone),
    );
  }

  /** Tells the user which of their edits have gone back with the round's, and how to get them. Each is named once. */
  private overlapLines(undone: Change[]): string[] {
    const all = Object.entries(this.patch.overlaps ?? this.state.overlaps);
    const gone = all.filter(([path]) => undone.some((change) => change.path === path));
    this.patch.overlaps = Object.fromEntries(all.filter((overlap) => !gone.includes(overlap)));
    return [...Map.groupBy(gone, ([, commit]) => commit)].map(([commit, overlaps]) => {
      const paths = overlaps.map(([path]) => this.repository.fromCwd(path));
      const restore = restoreCommand(commit.slice(0, 10), paths.length > 1 ? undefined : paths[0]);
      return `An edit of yours in ${paths.map((path) => oneLine(path)).join(", ")} overlapped the round's, and went back with it. To get your version:\n  ${restore}`;
    });
  }

  /** Tells the user what a take-back has changed, and what it has left in HEAD and the index. */
  private async reportTakeBack(undone: Change[], result: Undone): Promise<void> {
    const { iteration, hinted, firstCommit, found } = this.state;
    const staged = await this.findHeld(undone, result.after);
    const untracked = hinted ? [] : undone.filter(({ path, from }) => from && !staged?.has(path));
    const old = untracked.length > 0 && firstCommit ? await this.repository.files(firstCommit) : undefined;
    const users = this.repository.namesOf(untracked.filter(({ path }) => old?.has(path)));
    if (users) this.patch.hinted = true;
    const { named, unnamed } = this.byNaming(undone.filter(({ to }) => isBlob(to)));
    const paths = this.pathsOf([...unnamed, ...named]).slice(0, REMEMBERED_PATHS);
    if (result.saved) this.patch.found.undone = { commit: result.saved, paths, unnamed: unnamed.length };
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
