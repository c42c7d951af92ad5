// Takes the snapshots of the open round, tells its changes from the user's, and commits it.
import { isOver, Loop, type State } from "../../index.ts";
import { hasGuards } from "../options/table.ts";
import type { Findings, Patch } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { announce } from "../runtime/notices.ts";
import { splitWords } from "../util/text.ts";
import { rivalLoop } from "./admit.ts";
import { Chain, roundMessage } from "./chain.ts";
import { closeEdits, openEdit, withEdits } from "./edits.ts";
import { type Change, differences, type Entries, isSame, type Snapshot, UNCOVERED } from "./entries.ts";
import type { Author } from "./ignored.ts";
import { lostFiles, noteDeletions } from "./lost.ts";
import { headMark, type Move, usersMoves } from "./moves.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { chainOf, goesBack, REMEASURE, REMEMBERED_PATHS, takenForUsers } from "./state.ts";
import { UsersWork } from "./users-work.ts";
import { lostText, uncoveredLine } from "./words.ts";

/** The work of one task on the files of the open round. `patch` gathers the changes of state that result. */
export class RoundFiles {
  readonly patch: Patch & { found: Findings } = { found: {} };
  protected readonly loop: Loop;
  protected readonly state: State;
  protected readonly snapshots: Snapshots;
  protected readonly repository: Repository;
  protected readonly chain: Chain;
  protected readonly round: string;

  constructor(loop: Loop, state: State, snapshots: Snapshots) {
    this.loop = loop;
    this.state = state;
    this.snapshots = snapshots;
    this.repository = snapshots.repository;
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

  /** Finds out whether the user has changed the files that the best was measured on. */
  async look(): Promise<void> {
    if (this.state.open && this.state.tree) {
      await this.resume(true);
      return;
    }
    const [now, tip] = [await this.snapshots.begin(this.state), await this.chain.tip()];
    if (now.tree !== tip?.tree) Object.assign(this.patch, REMEASURE);
  }

  async begin(): Promise<void> {
    const { options, open, tree, outcome, iteration, best, firstCommit, bestCommit, unsaved } = this.state;
    const rival = hasGuards(options) && rivalLoop(this.loop.ctx, options, this.state.owner.since);
    if (rival) throw new Error(rival);
    const retried = open && tree && (await this.resume(false));
    const start = retried ? retried.start : await this.snapshots.begin(this.state);
    // A round that is to be taken up again stays closed until its instruction goes out.
    if (!retried) {
      const snapshots = outcome ? { start: start.name, end: start.name } : { start: start.name };
      Object.assign(this.patch, {
        tree: snapshots,
        betweenCalls: true,
        edits: {},
        overlaps: {},
        headMark: await headMark(this.repository),
      });
      await this.noteEditsSinceLastRound(start);
    }
    if (unsaved && unsaved <= iteration) await this.chain.addLate(start, unsaved);
    const head = retried
      ? (this.patch.head ?? this.state.head)
      : (await this.snapshots.originOf()).head || "none";
    const moved = !retried && this.state.head && this.state.head !== head && !unsaved;
    const commit = await this.chain.add(start, "files", `Before ${this.round}`, moved ? head : undefined);
    const isBest = options["keep-best"] || (!open && best?.round === iteration && !bestCommit);
    Object.assign(this.patch, {
      head,
      unsaved: 0,
      firstCommit: firstCommit || commit,
      bestCommit: isBest ? commit : best ? bestCommit : "",
    });
    this.nameUncovered(start, start);
    this.loop.display.warnOnce("git");
  }

  /** Takes a snapshot before a tool call of the round. `file` is all that the call can change, where that is known. */
  async beforeCall(file?: string): Promise<void> {
    const [, last] = await this.trees();
    const edits = file && (await openEdit(this.repository, last.entries, this.state.edits, file));
    if (edits) this.patch.edits = edits;
    else {
      await this.update("user", true);
      this.patch.betweenCalls = false;
    }
  }

  /** Takes a snapshot once the tool calls that ran side by side have all ended. */
  async afterCalls(): Promise<void> {
    const { betweenCalls, edits } = this.state;
    if (betweenCalls)
      this.patch.edits = await closeEdits(this.repository, (await this.trees())[1].entries, edits);
    else await this.update("round", true);
  }

  /**
   * Takes the snapshot after the round's run. If a crash or a failure came during a tool call, all changes since the
   * last snapshot are the round's.
   */
  async capture(): Promise<void> {
    const { snapshots } = this;
    const { end } = await this.update(this.state.betweenCalls ? "user" : "round", true);
    const lost = (await lostFiles(snapshots, end)).filter((path) => !this.state.lost.includes(path));
    if (lost.length > 0) {
      announce(this.loop, `Round ${this.state.iteration} has deleted ${lostText(lost)}`, "warning");
      this.patch.lost = [...this.state.lost, ...lost].slice(0, REMEMBERED_PATHS);
    }
  }

  /** Takes a snapshot as the round is taken up again. All that has changed since its last one is the user's. */
  resume(affectsBest: boolean): Promise<{ start: Snapshot; end: Snapshot }> {
    return this.update("user", affectsBest);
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

  /** Takes a snapshot. What differs from the last is the work of `author`, except what the user's moves of HEAD bring. */
  protected async update(author: Author, affectsBest: boolean): Promise<{ start: Snapshot; end: Snapshot }> {
    const { snapshots, repository, state } = this;
    const [first, last] = await this.trees();
    const end = await snapshots.take(first);
    await noteDeletions(snapshots, author);
    const { moves, mark } = await usersMoves(repository, state.headMark);
    Object.assign(this.patch, { betweenCalls: true, edits: {}, headMark: mark });
    let start = first;
    if (
      moves.length > 0 ||
      (author === "user" && (end.name !== last.name || Object.keys(state.edits).length > 0))
    ) {
      const work = new UsersWork(repository, first.entries, end.entries);
      const before = author === "user" ? withEdits(last.entries, state.edits, end.entries) : undefined;
      await this.addMoves(work, moves, before);
      if (before) await work.addEdits(snapshots.changes({ entries: before }, end));
      await this.noteOverlaps(work, end);
      start = await this.startWith(work, first, moves.at(-1)?.to);
    }
    if (start.tree !== first.tree && affectsBest && state.options["keep-best"])
      Object.assign(this.patch, REMEASURE);
    await this.keep(start, end);
    return { start, end };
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
  protected async startWith(work: UsersWork, first: Snapshot, movedTo?: string): Promise<Snapshot> {
    const entries = work.finish(first.entries);
    const start = entries ? await this.snapshots.save(entries) : first;
    if (entries || movedTo) await this.chain.add(start, "files", `Before ${this.round}`, movedTo);
    if (movedTo) this.patch.head = movedTo;
    if (entries) await this.noteProtected(this.snapshots.changes(first, start));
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

  protected async noteEditsSinceLastRound(start: Snapshot): Promise<void> {
    const { options, firstCommit } = this.state;
    const tip = options.protect && firstCommit ? await this.chain.tip() : undefined;
    if (!tip || tip.tree === start.tree) return;
    const changes = differences(
      await this.repository.files(tip.tree),
      await this.repository.files(start.tree),
    );
    await this.noteProtected(changes.filter(({ path }) => path !== this.repository.progress));
  }

  private async noteProtected(changes: Change[]): Promise<void> {
    const paths = (await this.protectedAmong(changes)).map(({ path }) => this.repository.fromCwd(path));
    Object.assign(this.patch, takenForUsers({ ...this.state, ...this.patch }, paths));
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
