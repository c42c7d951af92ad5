// Keeps two snapshots of the open round: `start`, the files as they would be without the round, and its latest. All that
// differs between the two is the round's work, and nothing else is: a change that the record gives to someone else is
// merged into `start` too.
import { isOver, Loop, realPath, type State } from "../../index.ts";
import type { Move } from "../changes/moves.ts";
import { ChangeRecord } from "../changes/record.ts";
import { hasGuards } from "../options/table.ts";
import type { Findings, Patch } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { announce } from "../runtime/notices.ts";
import { service } from "../util/service.ts";
import { splitWords } from "../util/text.ts";
import { rivalLoop } from "./admit.ts";
import { Chain, roundMessage } from "./chain.ts";
import { closeEdits, openEdit, withEdits } from "./edits.ts";
import {
  type Change,
  differences,
  type Entries,
  isOfFile,
  isSame,
  type Snapshot,
  UNCOVERED,
} from "./entries.ts";
import { lostFiles, noteDeletions } from "./lost.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { chainOf, goesBack, isRoundAtWork, REMEASURE, REMEMBERED_PATHS } from "./state.ts";
import { UsersWork } from "./users-work.ts";
import { lostText, uncoveredLine } from "./words.ts";

/** The work of one task on the files of the open round. `patch` gathers the changes of state that result. */
export class RoundFiles {
  readonly patch: Patch & { found: Findings } = { found: {} };
  protected readonly loop: Loop;
  protected readonly state: State;
  protected readonly snapshots: Snapshots;
  protected readonly repository: Repository;
  protected readonly record: ChangeRecord;
  protected readonly chain: Chain;
  protected readonly round: string;

  constructor(loop: Loop, state: State, snapshots: Snapshots) {
    this.loop = loop;
    this.state = state;
    this.snapshots = snapshots;
    this.repository = snapshots.repository;
    this.record = service(loop, ChangeRecord);
    this.chain = new Chain(this.repository, chainOf(state));
    this.round = `round ${state.iteration + (state.open ? 0 : 1)}`;
  }

  /**
   * Handles a checkout that lacks the loop's chain. That can be a fresh checkout only as a process takes the loop
   * over; later it is a fault.
   */
  async recover(): Promise<void> {
    const { tree, firstCommit, iteration, open, outcome } = this.state;
    const tip = await this.chain.tip();
    const held = tree && (tree.start.includes("-") ? this.snapshots.has(tree.start) : tip);
    if (!tip) Object.assign(this.patch, { firstCommit: "", bestCommit: "" });
    if (tree ? held : tip || !firstCommit) return;
    const lostIn = iteration + (open && !isOver(outcome) ? 0 : 1);
    Object.assign(this.patch, { tree: null, beforeAnswer: "", strays: {}, lostIn }, REMEASURE);
    if (isOver(outcome)) this.patch.found.unguarded = true;
    this.loop.display.warn(
      "The loop's checkpoints are not in this checkout. It starts from these files, and tells the model that its edits are gone.",
    );
  }

  /** Between two rounds, finds out whether the user has changed the files that the best was measured on. */
  async compareWithBest(): Promise<void> {
    const [now, tip] = [await this.snapshots.begin(this.state), await this.chain.tip()];
    if (now.tree !== tip?.tree) Object.assign(this.patch, REMEASURE);
  }

  /** Takes the first snapshot of a round. */
  async begin(): Promise<void> {
    const { outcome, head: before, unsaved } = this.state;
    this.refuseRival();
    const start = await this.snapshots.begin(this.state);
    // A round that is to be taken up again stays closed until its instruction goes out.
    const tree = outcome ? { start: start.name, end: start.name } : { start: start.name };
    const head = (await this.snapshots.originOf()).head || "none";
    Object.assign(this.patch, { tree, edits: {}, overlaps: {}, head });
    await this.commitStart(start, before && before !== head && !unsaved ? head : undefined);
  }

  /** Takes a snapshot as a round that broke off is taken up again. */
  async retry(): Promise<void> {
    this.refuseRival();
    await this.commitStart((await this.update(undefined, false)).start);
  }

  /** Takes a snapshot. After the round's run it also names the ignored files that the round has deleted. */
  async look(by?: "loop"): Promise<{ start: Snapshot; end: Snapshot }> {
    const { state } = this;
    const { start, end } = await this.update(by, !by || isOver(state.outcome));
    const gone = state.outcome && isRoundAtWork(state) ? await lostFiles(this.snapshots, end) : [];
    const lost = gone.filter((path) => !state.lost.includes(path));
    if (lost.length > 0) {
      announce(this.loop, `Round ${state.iteration} has deleted ${lostText(lost)}`, "warning");
      this.patch.lost = [...state.lost, ...lost].slice(0, REMEMBERED_PATHS);
    }
    return { start, end };
  }

  /** Sets `edits` if the round's call of `edit` or `write` can be followed through its one file. */
  async beforeEdit(path: string): Promise<void> {
    const { repository, state } = this;
    const [, last] = await this.trees();
    const edits =
      isRoundAtWork(state) &&
      (await openEdit(repository, last.entries, state.edits, repository.fromRoot(path)));
    if (edits) this.patch.edits = edits;
  }

  async afterEdits(): Promise<void> {
    this.patch.edits = await closeEdits(this.repository, (await this.trees())[1].entries, this.state.edits);
  }

  /** Adds the round to the chain. The parent of its commit always holds the files as the round began. */
  async commit(): Promise<void> {
    const [start, end] = await this.trees();
    const tip = await this.chain.tip();
    const repeated = tip?.tree === end.tree && tip.subject.startsWith(`Round ${this.state.iteration}:`);
    if (!repeated && tip?.tree !== start.tree) await this.chain.add(start, "files", `Before ${this.round}`);
    const message = roundMessage(this.state, reportOf(this.loop.store.rounds(1)[0]));
    const commit = await this.chain.add(end, goesBack(this.state) ? "taken-back" : "round", message);
    const [head] = await Promise.all([this.repository.commitOf("HEAD"), this.chain.pin()]);
    this.patch.head = head || "none";
    if (Object.keys(this.state.strays).length > 0)
      this.patch.strays = stillHeld(this.state.strays, await this.held(), end);
    Object.assign(this.patch.found, { committed: true, commit });
  }

  /** The round's first snapshot, and its latest. */
  protected async trees(): Promise<[start: Snapshot, end: Snapshot]> {
    const { start = "", last = start, end = last } = this.state.tree ?? {};
    return [await this.snapshots.load(start), await this.snapshots.load(end)];
  }

  protected async keep(start: Snapshot, end: Snapshot): Promise<void> {
    const pinned = this.state.tree?.end ?? this.state.tree?.last;
    if (end.tree !== start.tree && end.name !== pinned) await this.chain.pin(end);
    this.patch.tree = { start: start.name, [this.state.outcome ? "end" : "last"]: end.name };
    this.nameUncovered(start, end);
  }

  protected async held(): Promise<Entries[]> {
    return [
      await this.repository.files(await this.repository.commitOf("HEAD")),
      await this.repository.files(),
    ];
  }

  protected name(uncovered: Record<string, string>): void {
    const known = this.patch.uncovered ?? this.state.uncovered;
    const room = Math.max(0, REMEMBERED_PATHS - Object.keys(known).length);
    const news = Object.entries(uncovered)
      .filter(([path]) => !Object.hasOwn(known, path))
      .slice(0, room);
    if (news.length === 0) return;
    this.patch.uncovered = { ...known, ...Object.fromEntries(news) };
    announce(this.loop, news.map(uncoveredLine).join("\n"), "warning");
  }

  protected protectedAmong(changes: Change[]): Promise<Change[]> {
    const { protect } = this.state.options;
    return this.repository.matching(protect ? changes : [], ["--", ...splitWords(protect ?? "")]);
  }

  /** The paths of the changed files, from the loop's folder. */
  protected pathsOf(changes: Change[]): string[] {
    return changes.filter(isOfFile).map(({ path }) => this.repository.fromCwd(path));
  }

  private refuseRival(): void {
    const { options, owner } = this.state;
    const rival = hasGuards(options) && rivalLoop(this.loop.ctx, options, owner.since);
    if (rival) throw new Error(rival);
  }

  /** Adds the files that a round begins with to the chain. `movedTo` is where the user has put HEAD since the last. */
  private async commitStart(start: Snapshot, movedTo?: string): Promise<void> {
    const { options, open, iteration, best, firstCommit, bestCommit, unsaved } = this.state;
    if (unsaved && unsaved <= iteration) await this.chain.addLate(start, unsaved);
    const commit = await this.chain.add(start, "files", `Before ${this.round}`, movedTo);
    const isBest = options["keep-best"] || (!open && best?.round === iteration && !bestCommit);
    Object.assign(this.patch, {
      unsaved: 0,
      firstCommit: firstCommit || commit,
      bestCommit: isBest ? commit : best ? bestCommit : "",
    });
    this.nameUncovered(start, start);
    this.loop.display.warnOnce("git");
  }

  /** Takes a snapshot, and merges into `start` what the record does not give to the round. */
  private async update(
    by: "loop" | undefined,
    affectsBest: boolean,
  ): Promise<{ start: Snapshot; end: Snapshot }> {
    const { snapshots, repository, record, state } = this;
    const [[first, last], verdict] = [await this.trees(), await record.verdict(state, by)];
    const isRounds = by ? isOver(state.outcome) : verdict.by === "model" && isRoundAtWork(state);
    const end = await snapshots.take(first);
    await noteDeletions(snapshots, isRounds ? "round" : "user");
    const hasChanged = end.name !== last.name || Object.keys(state.edits).length > 0;
    await record.note(verdict, this.pathsToNote(hasChanged ? snapshots.changes(last, end) : []));
    Object.assign(this.patch, verdict.next, { edits: {} });
    let start = first;
    if (verdict.moves.length > 0 || (!isRounds && hasChanged)) {
      const work = new UsersWork(repository, first.entries, end.entries);
      const before = isRounds ? undefined : withEdits(last.entries, state.edits, end.entries);
      await this.addMoves(work, verdict.moves, before);
      if (before) await work.addEdits(snapshots.changes({ entries: before }, end));
      await this.noteOverlaps(work, end);
      start = await this.startWith(work, first, verdict.moves.at(-1)?.to);
    }
    if (start.tree !== first.tree && affectsBest && state.options["keep-best"])
      Object.assign(this.patch, REMEASURE);
    await this.keep(start, end);
    return { start, end };
  }

  /** The paths that the record has to read, unless it must look for itself: no snapshot sees into another repository. */
  private pathsToNote(changes: Change[]): string[] | undefined {
    const { repository, record, state } = this;
    const isWhole = realPath(repository.root) === record.project.root;
    if (!isWhole || changes.some(({ from, to }) => (to ?? from)?.gap === UNCOVERED.repository))
      return undefined;
    return [...this.pathsOf(changes), ...Object.keys(state.edits).map((path) => repository.fromCwd(path))];
  }

  /** Merges the user's moves of HEAD. A commit does not lift --protect, as it may hold what the model has just done. */
  protected async addMoves(work: UsersWork, moves: Move[], before?: Entries): Promise<void> {
    const { repository, snapshots } = this;
    for (const move of moves) {
      const changes = differences(await repository.files(move.from), await repository.files(move.to));
      const guarded = new Set(move.kind === "commit" ? await this.protectedAmong(changes) : []);
      await work.addMove(
        move,
        changes.filter((change) => !guarded.has(change)),
        before,
      );
    }
    if (moves.length === 0) return;
    const brought = { ...(await snapshots.originOf()).brought, ...work.brought };
    await snapshots.amendOrigin({ brought, branch: await repository.line(["branch", "--show-current"]) });
  }

  /** Makes the result of the merge the snapshot that the round began with. `movedTo` is where the user has put HEAD. */
  private async startWith(work: UsersWork, first: Snapshot, movedTo?: string): Promise<Snapshot> {
    const entries = work.finish(first.entries);
    const start = entries ? await this.snapshots.save(entries) : first;
    if (entries || movedTo) await this.chain.add(start, "files", `Before ${this.round}`, movedTo);
    if (movedTo) this.patch.head = movedTo;
    return start;
  }

  /** Saves the user's edits that overlap the round's in the chain at once, since a later tool call may overwrite them. */
  private async noteOverlaps({ overlaps, start }: UsersWork, end: Snapshot): Promise<void> {
    const commit =
      overlaps.length > 0 ? await this.chain.add(end, "put-back", `Your edit during ${this.round}`) : "";
    const remaining = Object.entries(this.state.overlaps).filter(
      ([path]) => !isSame(start.get(path), end.entries.get(path)),
    );
    this.patch.overlaps = Object.fromEntries([...remaining, ...overlaps.map((path) => [path, commit])]);
  }

  /**
   * Tells the user of paths that no snapshot holds: a nested repository once it has changed, and any other path at
   * once.
   */
  private nameUncovered(start: Snapshot, end: Snapshot): void {
    const uncovered: Record<string, string> = {};
    for (const [path, entry] of end.entries) {
      const quiet = entry.gap === UNCOVERED.repository && isSame(entry, start.entries.get(path));
      if (entry.gap && !quiet) uncovered[path.replace(/\/\.git$/, "/")] = entry.gap;
    }
    this.name(uncovered);
  }
}

/** The versions that HEAD or the index still holds, and the files do not. */
export function stillHeld(
  versions: Record<string, string>,
  held: Entries[],
  { entries }: Snapshot,
): Record<string, string> {
  const has = (files: Entries, [path, id]: [string, string]): boolean => (files.get(path)?.id ?? "") === id;
  const kept = Object.entries(versions).filter(
    (version) => held.some((files) => has(files, version)) && !has(entries, version),
  );
  return Object.fromEntries(kept.slice(0, REMEMBERED_PATHS));
}
