// Runs the work between two rounds. features/index.ts has its order.
import * as Ai from "@earendil-works/pi-ai";
import {
  BACKOFF,
  doubled,
  type Ending,
  type EndingRow,
  HELD_UP,
  Loop,
  LoopPart,
  type Moment,
  oneLine,
  type State,
  type Step,
  type TaskStep,
} from "../../index.ts";
import { type Patch, patched } from "../rounds/state.ts";
import { service } from "../util/service.ts";
import { callUser } from "./notices.ts";

/** Print mode, where nobody can mend anything, ends the loop after so many failures in a row. */
export const HEADLESS_TRIES = 3;

export interface Task {
  /** Whether the task has to run now. It asks only what the state and the moment say, never which task ran last. */
  due(state: State, moment: Moment): unknown;
  /**
   * The status line's word for a slow task, which the user's message or a stop aborts. A task without it runs to its
   * end; if it throws, it is tried again, and no round starts until it has worked.
   */
  doing?: string;
  /** Does the work. A result that holds only until someone else may touch the files is stored together with `epoch`. */
  run(loop: Loop, state: State, within: { signal: AbortSignal; epoch: number }): Promise<Patch>;
}

/** A task that has failed, how often in a row, and when last. */
interface Fault {
  task: string;
  text: string;
  count: number;
  at: number;
}

declare module "../../index.ts" {
  interface Facts {
    busy?: boolean; // A task that must run to its end is under way.
    fault?: Fault;
  }
}

/** The first of these tasks that is due. */
export function dueTask(
  tasks: [string, Task][],
  state: State,
  moment: Moment,
  isAfterRun = false,
): Step | undefined {
  const [name, task] = tasks.find(([, each]) => each.due(state, moment)) ?? [];
  if (!name || !task) return undefined;
  const { doing } = task;
  const run: TaskStep["run"] = async (loop, signal) => {
    if (!doing) return service(loop, Tasks).complete(name, task, moment.epoch);
    const patch = await task.run(loop, loop.store.state, { signal, epoch: moment.epoch });
    return (later) => patched(later, patch);
  };
  return { do: "task", name, doing, urgent: isAfterRun && !doing, run };
}

/**
 * The step to take while a task is under way or has failed. Nothing goes past the former, and only a stop goes past
 * the latter.
 */
export function heldUp(state: State, moment: Moment, endings: Record<Ending, EndingRow>): Step | undefined {
  const { busy, fault, ending, skipSlowWork, headless, now } = moment;
  if (busy)
    return { do: "task", name: "finish", urgent: true, run: async (loop) => service(loop, Tasks).busy };
  if (!fault || state.found.unguarded) return undefined;
  if (ending && (endings[ending].leaves || !state.outcome)) return { do: "stop", ending };
  if (ending && (skipSlowWork || state.phase === "stopping")) {
    return {
      do: "update",
      name: "giveUp",
      update: (later) => patched(later, { found: { unguarded: true } }),
    };
  }
  if (headless && fault.count >= HEADLESS_TRIES) return { do: "stop", ending: "guard" };
  const until = fault.at + doubled(BACKOFF, fault.count) * 1000;
  return now < until ? { do: "wait", until } : undefined;
}

/** Runs the tasks that must not be interrupted, and remembers the one that keeps failing. */
export class Tasks extends LoopPart {
  busy?: Promise<void>;
  private failing?: Fault;

  get fault(): Fault | undefined {
    return this.failing;
  }

  /** Lets the task that has failed have another try at once. */
  clearFault(): void {
    this.failing = undefined;
  }

  /** Runs other work on the files when no task does. No task begins and the loop does not end meanwhile. */
  async exclusively(work: () => Promise<void>): Promise<void> {
    while (this.busy) await this.busy;
    const done = work().finally(() => (this.busy = undefined));
    this.busy = done.catch(() => {});
    return done;
  }

  /** Runs a task to its end, and stores what it found. */
  complete(name: string, task: Task, epoch: number): Promise<void> {
    const { store, display, driver } = this.loop;
    const succeed = (patch: Patch): void => {
      store.update((state) => patched(state, patch));
      if (this.failing?.task !== name) return;
      this.clearFault();
      display.say("What held the loop up is mended, so it goes on.");
    };
    const fail = (error: unknown): void => {
      const count = (this.failing?.count ?? 0) + 1;
      this.failing = { task: name, text: oneLine(Ai.formatThrownValue(error)), count, at: Date.now() };
      if (count === 1) callUser(this.loop, "guard", `${HELD_UP} ${this.failing.text}`);
    };
    return (this.busy ??= task
      .run(this.loop, store.state, { signal: new AbortController().signal, epoch })
      .then(succeed, fail)
      .finally(() => {
        this.busy = undefined;
        driver.record();
      }));
  }
}

/** Forgets a failed task once the loop is past the point at which that task was due. */
export function hookTasks(loop: Loop): void {
  const { pi, store, driver, events } = loop;
  const tasks = service(loop, Tasks);
  events.on("judged", () => {
    if (!store.state.row?.unguarded) tasks.clearFault();
  });
  pi.on("turn_start", () => {
    if (driver.mode.is === "round") tasks.clearFault();
  });
}
