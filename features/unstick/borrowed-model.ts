// Lends the session to another model, for a rescue or --prepare, and brings the worker back.
import { Type } from "typebox";
import {
  Count,
  field,
  Loop,
  LoopPart,
  type Model,
  modelName,
  orNull,
  type StateOf,
  Text,
} from "../../index.ts";
import { findModelAndLevel, type Level, switchModel } from "../options/models.ts";
import { addressElsewhere } from "../remote/addresses.ts";
import type { Task } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";

export const LOAN_FIELDS = {
  /** While a model is borrowed: its name, and the model and thinking level to go back to. */
  loan: field(orNull(Type.Object({ model: Text, worker: Text, thinking: Text })), "ever"),
  lentIn: field(Count, "start"), // The epoch in which the model was borrowed. The worker comes back once that epoch is over.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof LOAN_FIELDS> {}
}

/** Switches to a borrowed model, and back to the worker, which is the model that the user had chosen. */
export class BorrowedModel extends LoopPart {
  private worker?: Model;

  /** Switches to the model with this name. The worker's name is saved first, in case of a crash. */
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

  /** Switches back to the worker, unless the user has chosen another model in the meantime. */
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

export const BORROWED_MODEL_TASKS = {
  giveBack: {
    due: ({ loan, lentIn }, { epoch, ending }) => loan && (lentIn !== epoch || ending),
    async run(loop) {
      await service(loop, BorrowedModel).end();
      return {};
    },
  },
} satisfies Record<string, Task>;

/** Brings the worker back once the loop is off. While it is on, a task between rounds does that. */
export async function giveBackIfOff(loop: Loop): Promise<void> {
  const { ctx, driver, store } = loop;
  if (driver.mode.is !== "off" || !store.state.loan || !ctx.isIdle() || addressElsewhere(loop)) return;
  await service(loop, BorrowedModel).end();
}
