// Compacts the context as soon as that is cheaper than sending it again and again. Pi waits until the window is nearly
// full, which with a million tokens costs most of a night's bill.
import {
  compactByPi,
  Count,
  field,
  Loop,
  type Model,
  modelName,
  oneLine,
  type Round,
  type StateOf,
} from "../../index.ts";
import { isPriced } from "../limits/cost.ts";
import { isLastRound } from "../limits/limits.ts";
import { Messages } from "../remote/messages.ts";
import { workOf } from "../rounds/sameness.ts";
import type { Patch } from "../rounds/state.ts";
import { workIn } from "../rounds/work.ts";
import type { Task } from "../runtime/tasks.ts";
import { service } from "../util/service.ts";

/**
 * Tokens above the floor at which the loop compacts: between two rounds, and in a round that does not fall silent. The
 * floor is the size that the context has once the model has read what it works on, and would have again.
 */
const ABOVE_FLOOR = { betweenRounds: 100_000, inRound: 150_000 };
/** A price tier is kept this far away, as the next request is larger than the last. The floor has to leave `room`. */
const BELOW_TIER = { margin: 15_000, room: 30_000 };
/** After a failure, the context has to grow by this much before the next try. */
const GROWTH_BEFORE_RETRY = 50_000;

export const COMPACTION_FIELDS = {
  compactAbove: field(Count, "start"), // The size below which a compaction that has failed is not tried again.
};

declare module "../../index.ts" {
  interface State extends StateOf<typeof COMPACTION_FIELDS> {}
  interface Facts {
    compactionPays?: boolean;
  }
}

/** The size from which a context with this floor is compacted. */
function compactionSize(floor: number, { cost }: Model, inRound: boolean): number {
  const tiers = (cost.tiers ?? []).map(({ inputTokensAbove }) => inputTokensAbove - BELOW_TIER.margin);
  const grown = floor + ABOVE_FLOOR[inRound ? "inRound" : "betweenRounds"];
  return Math.min(grown, ...tiers.filter((size) => size >= floor + BELOW_TIER.room));
}

/** A user who has turned compaction off, or has set a reserve for the model, has decided when to compact. */
function isLeftToPi({ pi }: Loop, model: Model): boolean {
  const { enabled = true, modelOverrides } = pi.getSettings().compaction ?? {};
  return !enabled || !isPriced(model) || modelOverrides?.[modelName(model)]?.reserveTokens !== undefined;
}

export function compactionPays(loop: Loop, inRound = false): boolean {
  const { state } = loop.store;
  const [{ floor, size }, { model }] = [loop.store.current().totals.context, loop.ctx];
  if (!floor || !model || size < Math.max(compactionSize(floor, model, inRound), state.compactAbove))
    return false;
  const { phase, options, open, iteration, wipe, loan, failure } = state;
  const isBeforeLast = !open && isLastRound({ ...state, iteration: iteration + 1 });
  const goesOn = phase === "running" && !isBeforeLast && !options.fresh && !wipe && !loan && !failure;
  return goesOn && !isLeftToPi(loop, model);
}

export const COMPACTION_TASKS = {
  compactEarly: {
    due: (_state, moment) => moment.compactionPays,
    doing: "compacting…",
    async run(loop, _state, { signal }): Promise<Patch> {
      const { store, display } = loop;
      const { cost, context } = store.current().totals;
      const before = `${context.size.toLocaleString("en")} tokens`;
      const complaint = await compactByPi(loop, signal);
      const paid = (store.current().totals.cost - cost).toFixed(2);
      if (!complaint)
        display.say(`Compacted a context of ${before} for $${paid}, so that each request costs less.`);
      else if (!signal.aborted)
        display.warn(`The context of ${before} stays, and is compacted later: ${oneLine(complaint)}`);
      signal.throwIfAborted();
      // A message that has waited for the compaction starts a run, which ends this task. So its result is stored here.
      store.update((state) =>
        complaint
          ? { ...state, compactAbove: context.size + GROWTH_BEFORE_RETRY }
          : {
              ...state,
              compactAbove: 0,
              hints: state.hints.map((hint) => (hint === "interrupted" ? "compacted" : hint)),
            },
      );
      service(loop, Messages).deliver();
      return {};
    },
  },
} satisfies Record<string, Task>;

/** Whether all that the round did between its last two compactions was to get results that it had got before. */
function hasReadAgain(round: Round): boolean {
  const [from, to] = round.entries.flatMap(({ type }, i) => (type === "compaction" ? i : [])).slice(-2);
  if (to === undefined) return false;
  const [earlier, latest] = [round.entries.slice(0, from), round.entries.slice(from, to)].map((entries) =>
    workOf(workIn({ ...round, entries }).calls),
  );
  return Boolean(latest?.length && latest.every((call) => earlier?.includes(call)));
}

/** Before each request of a round: ends a round that reads in a circle, and breaks off one whose context is too dear. */
export function hookCompaction(loop: Loop): void {
  const { pi, store, driver } = loop;
  let seen = 0;
  pi.on("turn_start", () => {
    if (driver.mode.is !== "round") return;
    const { compactions, handovers } = store.current().totals;
    const hasShrunk = compactions + handovers !== seen;
    seen = compactions + handovers;
    if (hasShrunk && store.rounds(1).some(hasReadAgain)) driver.cut("overflowing");
    // Pi compacts on request only while it is idle. A run that is cut as for an error is taken up again.
    else if (compactionPays(loop, true)) driver.cut("error");
  });
}
