// What is known of the working tree in this session, with checkpoints or without.
import * as Ai from "@earendil-works/pi-ai";
import { Loop, LoopPart, oneLine, type State } from "../../index.ts";
import { checkpoints, guards, handsOver } from "../command/options.ts";
import { own } from "../own.ts";
import type { Patch } from "../rounds/state.ts";
import { aroundToolCalls } from "../tool-calls.ts";
import { Authors } from "./authors.ts";
import { GuardedFiles } from "./guards.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { changedBetween, stampFiles, type Stamps } from "./stamps.ts";
import { filesFound } from "./state.ts";

/** Owns what is known of the working tree in this session. */
export class WorkingTree extends LoopPart {
  private snapshots?: Snapshots;
  /** The tree as the round began, and as it was last seen. */
  private before?: Stamps;
  private seen?: Stamps;

  /** Under a guard a failure holds the loop up. A bare --checkpoint only warns, and goes on without a tree. */
  async perform(state: State, work: (files: GuardedFiles) => Promise<unknown>): Promise<Patch> {
    try {
      this.snapshots ??= new Snapshots(await Repository.open(this.loop.ctx));
      const files = new GuardedFiles(this.loop, state, this.snapshots);
      await work(files);
      this.snapshots.settle();
      return files.patch;
    } catch (error) {
      this.snapshots?.distrust();
      if (guards(state.options) || state.found.aside) throw error;
      const { display } = this.loop;
      const text = `The snapshot failed, so rounds are not saved until it works again: ${oneLine(Ai.formatThrownValue(error))}`;
      if (display.isNews("git", true)) display.warn(text);
      return { tree: null, unsaved: state.iteration + (state.open ? 0 : 1) };
    }
  }

  async begin(state: State): Promise<Patch> {
    const { options, open } = state;
    const stamps = !checkpoints(options) || handsOver(options);
    if (stamps) await this.stamps();
    if (!open) this.before = stamps ? this.seen : undefined;
    return checkpoints(options) ? this.perform(state, (files) => files.begin()) : { tree: null };
  }

  async countFiles(state: State): Promise<Patch> {
    if (state.tree) return this.perform(state, (files) => files.countFiles());
    const { before } = this;
    if (!before) return {};
    const now = await this.stamps();
    this.before = undefined;
    const paths = changedBetween(before, now);
    const deleted = paths.filter((path) => !now.has(path));
    return { found: filesFound(paths, deleted) };
  }

  async haveMoved(): Promise<boolean> {
    const { seen } = this;
    const now = await this.stamps();
    return !seen || changedBetween(seen, now).length > 0;
  }

  async stamps(): Promise<Stamps> {
    return (this.seen = await stampFiles(this.loop.ctx, this.seen));
  }

  /** Undefined until a snapshot has been needed. */
  get authors(): Authors | undefined {
    return this.snapshots?.authors;
  }

  /** What changes meanwhile is the round's. */
  async during<Result>(work: () => Promise<Result>): Promise<Result> {
    const { authors } = this;
    await authors?.workBegins();
    try {
      return await work();
    } finally {
      await authors?.workEnds();
    }
  }

  forget(): void {
    this.snapshots?.forget();
  }
}

export function hookWorkingTree(loop: Loop): void {
  const tree = own(loop, WorkingTree);
  aroundToolCalls(
    loop,
    () => tree.authors?.workBegins(),
    () => tree.authors?.workEnds(),
  );
  loop.events.on("beat", () => tree.authors?.beat());
  loop.events.on("shown", () => {
    if (!loop.driver.on) tree.authors?.close();
  });
}
