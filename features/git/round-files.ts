// Takes the snapshots of the open round, tells its changes from the user's, and commits it.
import { isOver, Loop, type State } from "../../index.ts";
import { guards } from "../command/options.ts";
import { announce } from "../report/notices.ts";
import type { Findings, Patch } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { listed } from "../text.ts";
import { REMEASURE } from "../verify/state.ts";
import { rivalLoop } from "./admit.ts";
import type { Author } from "./authors.ts";
import { Chain, roundMessage } from "./chain.ts";
import {
  type Change,
  differences,
  dropOrphans,
  type Entries,
  type Entry,
  fromBytes,
  isBlob,
  isLink,
  isOfFile,
  isSame,
  type Snapshot,
  UNCOVERED,
} from "./entries.ts";
import { lostFiles } from "./lost.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { chainOf, goesBack, REMEMBERED_PATHS } from "./state.ts";
import { lostText, uncoveredLine } from "./words.ts";

/** One task's work on the open round's files. `patch` gathers what it finds. */
export class RoundFiles {
  readonly patch: Patch & { found: Findings } = { found: {} };
  protected readonly loop: Loop;
  protected readonly state: State;
  protected readonly snapshots: Snapshots;
  protected readonly repository: Repository;
  protected readonly chain: Chain;
  protected readonly round: string;
  /** Paths in which the user's edit and the round's cannot be told apart. */
  protected readonly conflicts = new Set<string>();

  constructor(loop: Loop, state: State, snapshots: Snapshots) {
    this.loop = loop;
    this.state = state;
    this.snapshots = snapshots;
    this.repository = snapshots.repository;
    this.chain = new Chain(this.repository, chainOf(state));
    this.round = `round ${state.iteration + (state.open ? 0 : 1)}`;
  }

  /** Only as a process takes the loop over can a missing chain mean a fresh checkout. Later it is a fault. */
  async recover(): Promise<void> {
    const { tree, firstCommit, iteration, open, outcome, options, owner } = this.state;
    const rival = guards(options) && rivalLoop(this.loop.ctx, owner.since);
    if (rival) throw new Error(rival);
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
    const retried = open && tree && (await this.resume(false));
    const start = retried ? retried.start : await this.snapshots.begin(this.state);
    // A round that is to be taken up again stays closed until its instruction goes out.
    if (!retried) this.patch.tree = outcome ? { start: start.name, end: start.name } : { start: start.name };
    if (unsaved && unsaved <= iteration) await this.chain.addLate(start, unsaved);
    const head = retried ? this.state.head : (await this.snapshots.originOf()).head || "none";
    const moved = this.state.head && this.state.head !== head && !unsaved;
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

  /** After the round's run. What has changed while no tool was at work is the user's. */
  async capture(): Promise<void> {
    const { snapshots } = this;
    const { end } = await this.update((change) => snapshots.authors.of(change), true);
    const lost = (await lostFiles(snapshots, end)).filter((path) => !this.state.lost.includes(path));
    if (lost.length > 0) {
      announce(this.loop, `Round ${this.state.iteration} has deleted ${lostText(lost)}`, "warning");
      this.patch.lost = [...this.state.lost, ...lost].slice(0, REMEMBERED_PATHS);
    }
    this.patch.found.left = listed([...this.conflicts].map(fromBytes)) || undefined;
  }

  /** All that has changed since the round's last snapshot is the user's. */
  resume(affectsBest: boolean): Promise<{ start: Snapshot; end: Snapshot }> {
    return this.update(() => "user", affectsBest);
  }

  /** The parent of a round's commit always holds the files as that round began. */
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
    if (end.tree !== start.tree) await this.chain.pin(end);
    this.patch.tree = { start: start.name, end: end.name };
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

  protected nameOverlap({ path }: Change): void {
    this.conflicts.add(path);
    this.name({ [path]: `both you and ${this.round} have edited it, so that round's change stays in it` });
  }

  /** Takes a snapshot, and moves the user's changes into the round's start, where nothing undoes them. */
  protected async update(
    authorOf: (change: Change) => Author | "both",
    affectsBest: boolean,
  ): Promise<{ start: Snapshot; end: Snapshot }> {
    const { snapshots } = this;
    const [first, last] = await this.trees();
    const end = await snapshots.take(first);
    const users = snapshots
      .changes(last, end)
      .map((change) => [change, authorOf(change)] as const)
      .filter(([, author]) => author !== "model");
    const start = users.length > 0 ? await this.startWith(users, first, end) : first;
    if (start !== first) await this.chain.add(start, "files", `Before ${this.round}`);
    if (start.tree !== first.tree && affectsBest && this.state.options["keep-best"])
      Object.assign(this.patch, REMEASURE);
    await this.keep(start, end);
    return { start, end };
  }

  private async startWith(
    users: (readonly [Change, Author | "both"])[],
    first: Snapshot,
    end: Snapshot,
  ): Promise<Snapshot> {
    const entries = new Map(first.entries);
    for (const [change, author] of users) {
      if (author === "both" && isOfFile(change)) this.nameOverlap(change);
      const entry =
        author === "both" ? change.to : await this.withoutRound(change, first.entries.get(change.path));
      if (entry) entries.set(change.path, entry);
      else entries.delete(change.path);
    }
    dropOrphans(entries, end.entries);
    return differences(first.entries, entries).length > 0 ? this.snapshots.save(entries) : first;
  }

  /** What a path would hold with the user's change and without the round's. */
  private async withoutRound(change: Change, first?: Entry): Promise<Entry | undefined> {
    const { from, to } = change;
    if (isSame(first, from) || isSame(first, to) || !to?.id) return to;
    const mergeable = isBlob(to) && isBlob(from) && isBlob(first) && ![to, from, first].some(isLink);
    const id = mergeable && (await this.repository.merge(to, from, first));
    if (id) return { id, mode: to.mode === from.mode ? first.mode : to.mode };
    this.nameOverlap(change);
    return to;
  }

  /** Another repository is named once it has changed; any other path at once. */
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
