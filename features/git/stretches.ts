// Takes a snapshot before and after each stretch of tool calls (one call, or several side by side), which tells the
// model's changes from the user's.
import * as Ai from "@earendil-works/pi-ai";
import { Loop, LoopPart, oneLine, type State } from "../../index.ts";
import { patched } from "../rounds/state.ts";
import { Tasks } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";
import { aroundToolCalls } from "../util/tool-calls.ts";
import { GuardedFiles } from "./guards.ts";
import { WorkingTree } from "./working-tree.ts";

/** Whether a tool call belongs to a running round that has its first snapshot. */
const isRoundsCall = ({ tree, open, outcome }: State): boolean => Boolean(tree && open && !outcome);

class Stretches extends LoopPart {
  /** Why the protected paths cannot be guarded during the current calls of an answer. */
  unguarded?: string;

  async beforeCall(file?: string): Promise<void> {
    const { store, driver } = this.loop;
    if (!driver.on) return;
    const { state } = store;
    if (isRoundsCall(state) && state.betweenCalls) {
      // Without the snapshot, all that has changed since the last one counts as the round's, so that the guard holds.
      await this.onFiles((files) => files.beforeCall(file)).catch(() => this.keepOpen());
    } else if (driver.mode.is === "between" && state.options.protect && !state.beforeAnswer) {
      this.unguarded = await this.onFiles((files) => files.beforeAnswer()).then(
        () => undefined,
        Ai.formatThrownValue,
      );
    }
    await service(this.loop, WorkingTree).beginTrace();
  }

  async afterCalls(surprised: boolean): Promise<void> {
    const { store, driver } = this.loop;
    service(this.loop, WorkingTree).trace.end();
    this.unguarded = undefined;
    if (!driver.on) return;
    if (store.state.beforeAnswer) return driver.catchUp();
    if (!isRoundsCall(store.state)) return;
    if (surprised) this.keepOpen();
    // After a failure the stretch stays open, and the task that follows the run tries again.
    await this.onFiles((files) => files.afterCalls()).catch(() => {});
  }

  private keepOpen(): void {
    this.loop.store.update((state) => ({ ...state, betweenCalls: false }));
    this.loop.store.save();
  }

  /** Does some work on the files. Its result is stored before the tool call runs, so that it holds after a crash. */
  private async onFiles(work: (files: GuardedFiles) => Promise<unknown>): Promise<void> {
    const { store, driver } = this.loop;
    await service(this.loop, Tasks).exclusively(async () => {
      const patch = await service(this.loop, WorkingTree).perform(store.state, work);
      store.update((state) => patched(state, patch));
      driver.record();
    });
  }
}

export function hookStretches(loop: Loop): void {
  const [stretches, tree] = [service(loop, Stretches), service(loop, WorkingTree)];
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
  loop.pi.on("user_bash", () => tree.trace.spareUsersCommand());
  loop.pi.on("session_shutdown", () => tree.trace.end());
  loop.events.on("judged", () => tree.clearTrace());
}
