// Saves, guards and takes back the files of the open round.
import { isOver, joined, Loop, type State } from "../../index.ts";
import { announce } from "../report/notices.ts";
import { type Findings, type Patch, patched } from "../rounds/state.ts";
import { reportOf } from "../rounds/work.ts";
import { listed, splitWords } from "../text.ts";
import { REMEASURE } from "../verify/state.ts";
import { Chain, roundMessage } from "./chain.ts";
import {
  canUndo,
  type Change,
  differences,
  dropOrphans,
  type Entries,
  type Entry,
  foldersAbove,
  fromBytes,
  isBlob,
  isFolder,
  isLink,
  isOfFile,
  isSame,
  namesOf,
  type Snapshot,
  UNCOVERED,
} from "./entries.ts";
import { lstatOf, movedIgnored } from "./ignored.ts";
import { Repository } from "./repository.ts";
import { revert } from "./revert.ts";
import { Snapshots } from "./snapshots.ts";
import { chainOf, filesFound, REMEMBERED_PATHS } from "./state.ts";
import { uncoveredLine } from "./words.ts";

/** One task's work on the open round's files. `patch` gathers what it finds. */
export class RoundFiles {
  readonly patch: Patch & { found: Findings } = { found: {} };
  private readonly loop: Loop;
  private readonly state: State;
  private readonly snapshots: Snapshots;
  private readonly repository: Repository;
  private readonly chain: Chain;
  private readonly round: string;
  /** Paths in which the user's edit and the round's cannot be told apart. */
  private readonly conflicts = new Set<string>();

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
    const { tree, firstCommit, iteration, open, outcome } = this.state;
    const tip = await this.chain.tip();
    const held = tree && (tree.start.includes("-") ? this.snapshots.has(tree.start) : tip);
    if (!tip) Object.assign(this.patch, { firstCommit: "", bestCommit: "" });
    if (tree ? held : tip || !firstCommit) return;
    const lostIn = iteration + (open && !isOver(outcome) ? 0 : 1);
    Object.assign(this.patch, { tree: null, strays: {}, lostIn }, REMEASURE);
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
    const [now, tip] = [await this.snapshots.begin(), await this.chain.tip()];
    if (now.tree !== tip?.tree) Object.assign(this.patch, REMEASURE);
  }

  async begin(): Promise<void> {
    const { options, open, tree, outcome, iteration, best, firstCommit, bestCommit, unsaved } = this.state;
    const retried = open && tree && (await this.resume(false));
    const start = retried ? retried.start : await this.snapshots.begin();
    // A round that is to be taken up again stays closed until its instruction goes out.
    if (!retried) this.patch.tree = outcome ? { start: start.name, end: start.name } : { start: start.name };
    if (unsaved && unsaved <= iteration) await this.chain.addLate(start, unsaved);
    const head = retried ? this.state.head : (await this.snapshots.originOf()).head || "none";
    const moved = this.state.head && this.state.head !== head && !unsaved;
    const commit = await this.chain.add(start, `Before ${this.round}`, moved ? head : undefined);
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

  /** All that has changed is the round's. */
  async capture(): Promise<[start: Snapshot, end: Snapshot]> {
    const start = await this.snapshots.load(this.state.tree?.start ?? "");
    const end = await this.snapshots.take(start);
    await this.keep(start, end);
    return [start, end];
  }

  /** All that has changed since the round's last snapshot is the user's, and so moves into its start. */
  async resume(affectsBest: boolean): Promise<{ start: Snapshot; end: Snapshot }> {
    const { snapshots } = this;
    const [first, last] = await this.trees();
    const end = await snapshots.take(first);
    const entries = new Map(first.entries);
    for (const change of snapshots.changes(last, end)) {
      const entry = await this.withoutRound(change, first.entries.get(change.path));
      if (entry) entries.set(change.path, entry);
      else entries.delete(change.path);
    }
    dropOrphans(entries, end.entries);
    const start = differences(first.entries, entries).length > 0 ? await snapshots.save(entries) : first;
    if (start !== first) await this.chain.add(start, `Before ${this.round}`);
    if (start.tree !== first.tree && affectsBest && this.state.options["keep-best"])
      Object.assign(this.patch, REMEASURE);
    await this.keep(start, end);
    return { start, end };
  }

  /** Puts the protected paths back, and finds what else the round has changed. */
  async countFiles(): Promise<void> {
    const [start, last] = await this.trees();
    const end = await this.protect(start, last);
    const files = this.snapshots.changes(start, end).filter(isOfFile);
    const paths = (changes: Change[]): string[] => changes.map(({ path }) => fromBytes(path));
    const deleted = paths(files.filter(({ to }) => !to?.id));
    Object.assign(this.patch.found, filesFound(paths(files), deleted, await this.snapshots.written()));
  }

  /** What the check has written counts as the round's. */
  async recount(): Promise<void> {
    await this.protect(...(await this.capture()));
  }

  /** Gives the files one side of the round. It is stored first that they may be in between. */
  async turnTo(side: "start" | "end"): Promise<void> {
    const { store } = this.loop;
    const [start, end] = await this.trees();
    store.update((state) => patched(state, { found: { aside: true } }));
    store.save();
    const wanted = side === "start" ? start : end;
    const paths = new Set(this.snapshots.changes(start, end).map(({ path }) => path));
    const now = await this.snapshots.take(start);
    const changes = this.snapshots.changes(wanted, now).filter(({ path }) => paths.has(path));
    await this.undo(
      start,
      now,
      changes,
      `Before ${this.round} was ${side === "start" ? "set aside" : "brought back"}`,
    );
    if (side === "end") this.patch.found.aside = undefined;
  }

  /** The parent of a round's commit always holds the files as that round began. */
  async commit(): Promise<void> {
    const [start, end] = await this.trees();
    const tip = await this.chain.tip();
    const repeated = tip?.tree === end.tree && tip.subject.startsWith(`Round ${this.state.iteration}:`);
    if (!repeated) await this.chain.add(start, `Before ${this.round}`);
    const report = reportOf(this.loop.store.rounds(1)[0]);
    const commit = await this.chain.add(end, roundMessage(this.state, report));
    const [head] = await Promise.all([this.repository.commitOf("HEAD"), this.chain.pin()]);
    this.patch.head = head || "none";
    if (Object.keys(this.state.strays).length > 0)
      this.patch.strays = stillHeld(this.state.strays, await this.held(), end);
    Object.assign(this.patch.found, { committed: true, commit });
  }

  async takeBack(): Promise<void> {
    const [first, last] = await this.trees();
    const { start, end } = await this.resume(true);
    const changes = this.snapshots.changes(start, end);
    const after = await this.undo(start, end, changes, `Before ${this.round} was taken back`);
    await this.chain.add(after, `After ${this.round} was taken back`);
    await this.chain.pin();
    // The round's own changes, so that a take-back which a crash has interrupted reports the same.
    const own = this.snapshots.changes(first, last).filter(isOfFile);
    const left = own.filter(
      ({ path }) => this.conflicts.has(path) || !isSame(after.entries.get(path), start.entries.get(path)),
    );
    const undone = own.filter((change) => !left.includes(change));
    if (left.some(({ from, to }) => (to ?? from)?.gap === UNCOVERED.repository))
      Object.assign(this.patch, REMEASURE);
    Object.assign(this.patch.found, {
      takenBack: true,
      intact: undone.length === 0 || undefined,
      left: joined(", ", namesOf(left), ...(await this.otherTraces(changes))) || undefined,
    });
    if (undone.length > 0) await this.report(undone, after);
  }

  /** Names what a take-back leaves besides files: ignored ones in a folder that was moved, and another branch. */
  private async otherTraces(changes: Change[]): Promise<string[]> {
    const origin = await this.snapshots.originOf();
    const traces: Record<string, string> = {};
    const moved = listed(movedIgnored(this.repository, origin).map(fromBytes));
    for (const { path, from, to } of moved ? changes : []) {
      if (!from && isFolder(to) && lstatOf(this.repository.at(path)))
        traces[`${path}/`] = `it holds ignored files, and these are missing: ${moved}`;
    }
    const branch = await this.repository.line(["branch", "--show-current"]);
    const [now, before] = [branch, origin.branch ?? branch].map((name) => name || "a detached HEAD");
    if (now !== before)
      traces[`the switch to ${now}`] =
        `${this.round} left the checkout there, and began on ${fromBytes(before ?? "")}`;
    this.name(traces);
    return Object.keys(traces).map(fromBytes);
  }

  private async trees(): Promise<[start: Snapshot, end: Snapshot]> {
    const { start = "", end = start } = this.state.tree ?? {};
    return [await this.snapshots.load(start), await this.snapshots.load(end)];
  }

  private async keep(start: Snapshot, end: Snapshot): Promise<void> {
    if (end.tree !== start.tree) await this.chain.pin(end);
    this.patch.tree = { start: start.name, end: end.name };
    this.nameUncovered(start, end);
  }

  /** What a path would hold with the user's change and without the round's. */
  private async withoutRound({ path, from, to }: Change, first?: Entry): Promise<Entry | undefined> {
    if (isSame(first, from) || isSame(first, to) || !to?.id) return to;
    const mergeable = isBlob(to) && isBlob(from) && isBlob(first) && ![to, from, first].some(isLink);
    const id = mergeable && (await this.repository.merge(to, from, first));
    if (id) return { id, mode: to.mode === from.mode ? first.mode : to.mode };
    this.conflicts.add(path);
    this.name({ [path]: `you have edited it since ${this.round} did, so that round's change stays in it` });
    return to;
  }

  private async protect(start: Snapshot, end: Snapshot): Promise<Snapshot> {
    const { options, iteration, found } = this.state;
    const all = options.protect ? this.snapshots.changes(start, end) : [];
    const files = await this.repository.matching(all, ["--", ...splitWords(options.protect ?? "")]);
    if (files.length === 0) return end;
    // The files may have changed since, if an earlier try has failed.
    const now = await this.snapshots.take(start);
    const paths = new Set(files.flatMap(({ path }) => [...foldersAbove(path), path]));
    const changes = this.snapshots.changes(start, now).filter(({ path }) => paths.has(path));
    const after = await this.undo(
      start,
      now,
      changes,
      `Before ${this.round}'s protected paths were put back`,
    );
    const stuck = changes.filter((change) => !canUndo(change));
    const why = stuck[0]?.to?.gap ?? stuck[0]?.from?.gap ?? "it was moved here from elsewhere";
    if (stuck.length > 0) throw new Error(`${namesOf(stuck)} is protected and cannot be put back: ${why}.`);
    await this.keep(start, after);
    await this.findHeld(files, after);
    this.patch.found.putBack = joined(", ", found.putBack, namesOf(files));
    this.loop.display.warn(
      `Round ${iteration} changed protected paths, which were put back: ${namesOf(files)}`,
    );
    return after;
  }

  /** Nothing is overwritten before it is in the chain, and nothing counts as undone before it is seen to be. */
  private async undo(start: Snapshot, now: Snapshot, all: Change[], subject: string): Promise<Snapshot> {
    const changes = all.filter(canUndo);
    if (changes.length === 0) return now;
    await this.chain.add(now, subject);
    this.name(await revert(this.repository, now.entries, changes));
    const after = await this.snapshots.take(start);
    // A new folder stays if it holds an ignored file.
    const wrong = changes.filter(
      ({ path, from }) =>
        !isSame(from, after.entries.get(path)) && (from || !isFolder(after.entries.get(path))),
    );
    if (wrong.length > 0)
      throw new Error(`${namesOf(wrong)} could not be put back. Is a process still writing there?`);
    return after;
  }

  private async held(): Promise<Entries[]> {
    return [
      await this.repository.files(await this.repository.commitOf("HEAD")),
      await this.repository.files(),
    ];
  }

  /** Finds which of the undone versions HEAD or the index has taken up. Gives the index as the round began. */
  private async findHeld(undone: Change[], after: Snapshot): Promise<Entries | undefined> {
    const [before, now] = [await this.snapshots.heldAtStart(), await this.held()];
    const versions = undone.flatMap(({ path }) =>
      now.flatMap((files, i) =>
        files.get(path)?.id === before[i]?.get(path)?.id ? [] : [[path, files.get(path)?.id ?? ""]],
      ),
    );
    const added = stillHeld(Object.fromEntries(versions), now, after);
    this.patch.strays = stillHeld({ ...this.state.strays, ...added }, now, after);
    if (Object.keys(added).length > 0) this.patch.found.strayed = true;
    return before[1];
  }

  /** Tells the user what a take-back has changed, and what it has left in HEAD and the index. */
  private async report(undone: Change[], after: Snapshot): Promise<void> {
    const { iteration, found, hinted, firstCommit } = this.state;
    const staged = await this.findHeld(undone, after);
    const untracked = hinted ? [] : undone.filter(({ path, from }) => from && !staged?.has(path));
    const old = untracked.length > 0 && firstCommit ? await this.repository.files(firstCommit) : undefined;
    const users = namesOf(untracked.filter(({ path }) => old?.has(path)));
    if (users) this.patch.hinted = true;
    if (!found.files && !users) return;
    const source = found.commit?.slice(0, 10) ?? `${chainOf(this.state)}~`;
    const text = joined(
      "\n",
      `Round ${iteration} was taken back: ${namesOf(undone)}. To get a file back:\n  git restore --source=${source} :/FILE`,
      this.patch.found.left && `It has left ${this.patch.found.left}.`,
      users &&
        `${users} was there before the loop, and is untracked. To exempt such a file, add it to .git/info/exclude.`,
      this.patch.found.strayed && "HEAD or the index still holds that work. The model is told so.",
    );
    announce(this.loop, text);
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

  private name(uncovered: Record<string, string>): void {
    const known = this.patch.uncovered ?? this.state.uncovered;
    const room = Math.max(0, REMEMBERED_PATHS - Object.keys(known).length);
    const news = Object.entries(uncovered)
      .filter(([path]) => !Object.hasOwn(known, path))
      .slice(0, room);
    if (news.length === 0) return;
    this.patch.uncovered = { ...known, ...Object.fromEntries(news) };
    this.loop.display.warn(news.map(uncoveredLine).join("\n"));
  }
}

/** The versions that HEAD or the index still holds, and the files do not. */
function stillHeld(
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
