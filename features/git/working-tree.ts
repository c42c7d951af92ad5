// What is known of the working tree in this session, with checkpoints or without.
import * as fs from "node:fs";
import * as Ai from "@earendil-works/pi-ai";
import { LoopPart, oneLine, realPath, type State } from "../../index.ts";
import { endsWhenMet, handsOver, hasGuards, takesCheckpoints } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import { workingTreeOf } from "../util/files.ts";
import { GuardedFiles } from "./guards.ts";
import { clearTrace, GitTrace } from "./moves.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { type ChangedFile, changedSince, type FileMark, markFiles } from "./stamps.ts";
import { filesFound } from "./state.ts";

/** Runs the tasks on the working tree, and remembers the repository and the files between them. */
export class WorkingTree extends LoopPart {
  readonly trace = new GitTrace();
  private opened?: Repository;
  private snapshots?: Snapshots;
  /** The files as the round began, and as they were last looked at. */
  private before?: FileMark;
  private seen?: FileMark;

  /**
   * Does some work on the snapshots. Under --keep-best or --protect a failure holds the loop up. A bare --checkpoint
   * only warns, and goes on without a snapshot.
   */
  async perform(state: State, work: (files: GuardedFiles) => Promise<unknown>): Promise<Patch> {
    try {
      this.snapshots ??= new Snapshots(await this.repository());
      const files = new GuardedFiles(this.loop, state, this.snapshots);
      await work(files);
      return files.patch;
    } catch (error) {
      this.snapshots?.distrust();
      if (hasGuards(state.options) || state.found.aside) throw error;
      const { display } = this.loop;
      const text = `The snapshot failed, so rounds are not saved until it works again: ${oneLine(Ai.formatThrownValue(error))}`;
      if (display.isNews("git", true)) display.warn(text);
      return { tree: null, unsaved: state.iteration + (state.open ? 0 : 1) };
    }
  }

  async begin(state: State): Promise<Patch> {
    const { options, open } = state;
    const marks = !takesCheckpoints(options) || handsOver(options);
    if (marks) await this.mark();
    if (!open) this.before = marks ? this.seen : undefined;
    return takesCheckpoints(options) ? this.perform(state, (files) => files.begin()) : { tree: null };
  }

  async countFiles(state: State): Promise<Patch> {
    if (state.tree) return this.perform(state, (files) => files.countFiles());
    const { before } = this;
    if (!before) return {};
    this.before = undefined;
    const changed = await changedSince(this.loop.ctx, before).catch(() => undefined);
    const paths = (files: ChangedFile[]): string[] => files.map(({ path }) => path);
    return changed
      ? { found: filesFound(paths(changed), paths(changed.filter(({ deleted }) => deleted))) }
      : {};
  }

  /** Whether a file may have changed since the last look. */
  async haveChanged(): Promise<boolean> {
    const changed = this.seen && (await changedSince(this.loop.ctx, this.seen).catch(() => undefined));
    await this.mark();
    return changed?.length !== 0;
  }

  async mark(): Promise<FileMark | undefined> {
    return (this.seen = await markFiles(this.loop.ctx, this.seen).catch(() => undefined));
  }

  async repository(): Promise<Repository> {
    return (this.opened ??= await Repository.open(this.loop.ctx));
  }

  /** Has git trace the processes that are started from now on. */
  async beginTrace(): Promise<void> {
    const { options } = this.loop.store.state;
    if (!takesCheckpoints(options) && !(endsWhenMet(options) && workingTreeOf(realPath(this.loop.ctx.cwd))))
      return;
    try {
      this.trace.begin(await this.repository());
    } catch {
      // Without a trace, no move of HEAD is known to be the user's.
      this.loop.store.update((state) => ({ ...state, headMark: null, answerMark: null }));
    }
  }

  async traced<Result>(work: () => Promise<Result>): Promise<Result> {
    await this.beginTrace();
    try {
      return await work();
    } finally {
      this.trace.end();
    }
  }

  clearTrace(): void {
    if (this.opened) clearTrace(this.opened);
  }

  forget(): void {
    this.snapshots?.forget();
    if (this.opened) fs.rmSync(this.opened.folder, { recursive: true, force: true });
  }
}
