// Looks at the files for the record of changes: by a snapshot while a round has them, and else by the cheap look.
import * as Ai from "@earendil-works/pi-ai";
import { LoopPart, oneLine, type State } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import { hasGuards, takesCheckpoints } from "../options/table.ts";
import type { Patch } from "../rounds/state.ts";
import { service } from "../util/service.ts";
import { GuardedFiles } from "./guards.ts";
import { Repository } from "./repository.ts";
import { Snapshots } from "./snapshots.ts";
import { filesFound, hasSnapshots } from "./state.ts";

/** Runs the work on the files, and remembers the repository and its snapshots in between. */
export class WorkingTree extends LoopPart {
  private readonly record = service(this.loop, ChangeRecord);
  private snapshots?: Snapshots;

  /**
   * Does some work on the snapshots. Under --keep-best or --protect a failure holds the loop up. A bare --checkpoint
   * only warns, and goes on without a snapshot.
   */
  async perform(state: State, work: (files: GuardedFiles) => Promise<unknown>): Promise<Patch> {
    try {
      this.snapshots ??= new Snapshots(await Repository.open(this.loop.ctx));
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

  /** Gives all that has changed since the latest look its author. `by` is given after a check. */
  async look(state: State, by?: "loop"): Promise<Patch> {
    if (hasSnapshots(state)) return this.perform(state, (files) => files.look(by));
    const verdict = await this.record.verdict(state, by);
    await this.record.note(verdict);
    // While a round is set aside its snapshots stand still, and the moves of HEAD wait for them.
    return state.found.aside ? { ...verdict.next, headMark: state.headMark } : verdict.next;
  }

  /** Looks before a tool call. A call of `edit` or `write` is `named` after its file, and only that is looked at. */
  async beforeCall(state: State, named?: string): Promise<Patch> {
    const path = named && (await this.record.open()).looks.project.pathNamed(named);
    const opened =
      path && hasSnapshots(state) && (await this.perform(state, (files) => files.beforeEdit(path)));
    if (path && (!opened || opened.edits))
      return { ...opened, ...(await this.record.beforeWrite(state, path)) };
    return { ...(await this.look(state)), betweenCalls: false };
  }

  /** Looks once the tool calls that ran side by side have all ended. */
  async afterCalls(state: State): Promise<Patch> {
    if (!state.betweenCalls) return this.look(state);
    await this.record.noteOnly(state, state.writing, "model");
    const edits = hasSnapshots(state) ? await this.perform(state, (files) => files.afterEdits()) : {};
    return { ...edits, writing: [] };
  }

  /** Takes the look, and the snapshot, with which a round begins. */
  async begin(state: State): Promise<Patch> {
    if (hasSnapshots(state) && takesCheckpoints(state.options))
      return this.perform(state, (files) => files.retry());
    const verdict = await this.record.verdict(state);
    const saved = takesCheckpoints(state.options) && (await this.perform(state, (files) => files.begin()));
    await this.record.note(verdict);
    if (!state.open) this.record.roundBegins();
    return { ...verdict.next, ...(saved || { tree: null }) };
  }

  async countFiles(state: State): Promise<Patch> {
    if (state.tree) return this.perform(state, (files) => files.countFiles());
    const files = this.record.ofRound(state.iteration);
    return files ? { found: filesFound(files) } : {};
  }

  forget(): void {
    this.snapshots?.forget();
  }
}
