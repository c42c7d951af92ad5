// Lends the session to another model, for a rescue or --prepare, and brings the worker back.
import { Type } from "typebox";
import { Count, Loop, LoopPart, type Model, modelName, orNull, Text } from "../index.ts";
import { findModelAndLevel, type Level, switchModel } from "./models.ts";
import { own } from "./own.ts";
import { addressElsewhere } from "./remote/addresses.ts";
import type { Task } from "./tasks.ts";

export const LOAN_FIELDS = {
  loan: orNull(Type.Object({ model: Text, worker: Text, thinking: Text })), // The way back.
  lentIn: Count, // The calm that it was lent in. It goes back after the run that ends that.
};

declare module "../index.ts" {
  interface State extends Fields<typeof LOAN_FIELDS> {}
}

/** Owns the model that stands in for the worker, and the way back. */
export class StandIn extends LoopPart {
  private worker?: Model;

  /** The way back is on disk before the switch. */
  async start(name: string): Promise<void> {
    const { pi, ctx } = this.loop;
    if (!ctx.model) return;
    this.worker = ctx.model;
    const model = modelName(findModelAndLevel(ctx, name).model);
    const loan = { model, worker: modelName(ctx.model), thinking: pi.getThinkingLevel() };
    this.loop.store.update((state) => ({ ...state, loan }));
    this.loop.store.save();
    await switchModel(this.loop, name);
  }

  /** A model that the user has chosen in the meantime stays. */
  async end(): Promise<void> {
    const { pi, ctx, display } = this.loop;
    const { loan } = this.loop.store.state;
    if (!loan) return;
    const standsIn = ctx.model && modelName(ctx.model) === loan.model;
    const worker = standsIn && this.find(loan.worker);
    const back = worker && (await pi.setModel(worker).catch(() => false));
    if (back) pi.setThinkingLevel(loan.thinking as Level);
    this.loop.store.update((state) => ({ ...state, loan: null }));
    this.loop.store.save();
    if (standsIn && !back)
      display.warn(`${loan.worker} is no longer available, so the model stays ${loan.model}.`);
  }

  /** Pi's own --model takes an id that it does not list, and copies the rest from that provider's models. */
  private find(name: string): Model | undefined {
    const models = this.loop.ctx.modelRegistry.getAll();
    const known = [this.worker, ...models].find((model) => model && modelName(model) === name);
    const sibling = models.find(({ provider }) => name.startsWith(`${provider}/`));
    const id = name.slice(name.indexOf("/") + 1);
    return known ?? (sibling && { ...sibling, id, name: id });
  }
}

export const STAND_IN_TASKS = {
  giveBack: {
    due: ({ loan, lentIn }, { calm, ending }) => loan && (lentIn !== calm || ending),
    async run(loop) {
      await own(loop, StandIn).end();
      return {};
    },
  },
} satisfies Record<string, Task>;

/** While the loop is on, the task does this. */
export async function giveBackIfOff(loop: Loop): Promise<void> {
  const { ctx, driver, store } = loop;
  if (driver.mode.is !== "off" || !store.state.loan || !ctx.isIdle() || addressElsewhere(loop)) return;
  await own(loop, StandIn).end();
}
