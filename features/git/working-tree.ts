// What is known of the working tree in this session, with checkpoints or without.
import * as Ai from "@earendil-works/pi-ai";
import { LoopPart, oneLine, type State } from "../../index.ts";
import { checkpoints, guards, handsOver } from "../command/options.ts";
import type { Patch } from "../rounds/state.ts";
import { Repository } from "./repository.ts";
import { RoundFiles } from "./round-files.ts";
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
  async perform(state: State, work: (files: RoundFiles) => Promise<unknown>): Promise<Patch> {
    try {
      this.snapshots ??= new Snapshots(await Repository.open(this.loop.ctx));
      const files = new RoundFiles(this.loop, state, this.snapshots);
      await work(files);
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
    return { found: filesFound(paths, deleted, changedBetween(before, now, "stamp")) };
  }

  async haveMoved(): Promise<boolean> {
    const { seen } = this;
    const now = await this.stamps();
    return !seen || changedBetween(seen, now).length > 0;
  }

  async stamps(): Promise<Stamps> {
    return (this.seen = await stampFiles(this.loop.ctx, this.seen));
  }

  forget(): void {
    this.snapshots?.forget();
  }
}
