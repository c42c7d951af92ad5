// Looks at the files before and after each stretch of tool calls (one call, or several side by side), which tells the
// model's changes from the user's.
import * as Ai from "@earendil-works/pi-ai";
import { Loop, LoopPart, oneLine, type State } from "../../index.ts";
import { ChangeRecord } from "../changes/record.ts";
import { isAnyCallOpen, watchesCalls } from "../changes/state.ts";
import { countsFiles } from "../options/table.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { aroundToolCalls } from "../util/tool-calls.ts";
import { isRoundAtWork } from "./state.ts";
import { WorkingTree } from "./working-tree.ts";

class Stretches extends LoopPart {
  /** Why the protected paths cannot be guarded during the current calls of an answer. */
  unguarded?: string;
  private readonly tree = service(this.loop, WorkingTree);
  private readonly record = service(this.loop, ChangeRecord);

  async beforeCall(file?: string): Promise<void> {
    const { store, driver } = this.loop;
    const { state } = store;
    if (!driver.on) return;
    if (!watchesCalls(state) && !state.tree)
      return state.unwatched ? undefined : this.save({ unwatched: true });
    // If the look fails, all that has changed since the last one counts as the model's, so that a guard holds.
    if (state.betweenCalls)
      await this.onFiles((now) => this.tree.beforeCall(now, file)).catch(() =>
        this.save({ betweenCalls: false }),
      );
    const isAnswer = driver.mode.is === "between" && !isRoundAtWork(state);
    if (isAnswer && state.options.protect && !state.beforeAnswer) {
      const snapshot = this.onFiles((now) => this.tree.perform(now, (files) => files.beforeAnswer()));
      this.unguarded = await snapshot.then(() => undefined, Ai.formatThrownValue);
    }
    if (countsFiles(state.options)) this.record.moves?.beginTrace();
  }

  async afterCalls(surprised: boolean): Promise<void> {
    const { store, driver } = this.loop;
    this.record.moves?.endTrace();
    this.unguarded = undefined;
    if (!driver.on || !isAnyCallOpen(store.state)) return;
    if (surprised) this.save({ betweenCalls: false });
    if (store.state.beforeAnswer) return driver.catchUp();
    // After a failure the stretch stays open, and the task that follows the run tries again.
    await this.onFiles((now) => this.tree.afterCalls(now)).catch(() => {});
  }

  /** A result is stored before the tool call runs, so that it holds after a crash. */
  private save(patch: Patch): void {
    this.loop.store.update((state) => patched(state, patch));
    this.loop.driver.record();
  }

  private onFiles(work: (state: State) => Promise<Patch>): Promise<void> {
    return service(this.loop, Tasks).exclusively(async () => this.save(await work(this.loop.store.state)));
  }
}

export function hookStretches(loop: Loop): void {
  const [stretches, record] = [service(loop, Stretches), service(loop, ChangeRecord)];
  aroundToolCalls(loop, {
    call: (file) => stretches.beforeCall(file),
    end: (surprised) => stretches.afterCalls(surprised),
  });
  loop.pi.on("tool_call", () => {
    const { unguarded } = stretches;
    if (!unguarded) return undefined;
    return {
      block: true,
      reason: `The loop cannot guard the protected paths now, so this call was not run: ${oneLine(unguarded)}`,
    };
  });
  loop.pi.on("user_bash", () => record.moves?.spareUsersCommand());
  loop.pi.on("session_shutdown", () => record.moves?.endTrace());
  loop.events.on("judged", () => record.moves?.clearTraces(loop.store.state.headMark));
}
