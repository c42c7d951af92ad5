// --max, --max-cost, --max-time and --patience: how much of each is used.
import { type Facts, joined, type Options, type Part, plural, type State } from "../index.ts";
import { hasLimit, type OptionName } from "./command/options.ts";
import type { Totals } from "./rounds/ledger.ts";
import { clockTime } from "./text.ts";

declare module "../index.ts" {
  interface Facts {
    cost?: number; // Since the loop was turned on.
  }
}

type Usage = Pick<Facts, "now" | "cost">;

export function answeredRounds(state: State): number {
  return state.iteration - state.base - (state.open ? 1 : 0);
}

export const isLastRound = ({ iteration, base, options }: State): boolean =>
  iteration - base >= (options.max ?? Infinity);

const USED = {
  max: answeredRounds,
  "max-cost": (_state, { cost = 0 }) => cost,
  "max-time": ({ startedAt }, { now }) => (now - startedAt) / 1000,
  patience: ({ flat }) => flat,
} satisfies Partial<Record<OptionName, (state: State, usage: Usage) => number>>;
export type Limit = keyof typeof USED;

export function isUsedUp(name: Limit, state: State, usage: Usage): boolean {
  // A sum of cents in floating point can fall just short of the limit that it equals.
  return USED[name](state, usage) >= (state.options[name] ?? Infinity) - 1e-9;
}

/** For the notice with which the loop starts. */
export function limitNotice(state: State, usage: Usage): Part {
  if (!hasLimit(state.options)) return "It has no limit. /loop --max N or /loop --max-cost USD sets one.";
  if (!(Object.keys(USED) as Limit[]).some((name) => isUsedUp(name, state, usage))) return undefined;
  const since = clockTime(state.startedAt, usage.now);
  return `A limit is used up already, as it counts from ${since}. Once the loop is off, /loop grants it anew.`;
}

export function dollars(cost: number, options: Options): string {
  return joined("/", `$${cost.toFixed(2)}`, options["max-cost"] && `$${options["max-cost"]}`);
}

export function usedSoFar(state: State, totals: Totals, and = ", "): string {
  return plural(answeredRounds(state), "round") + and + costSoFar(state, totals);
}

export function costSoFar({ options }: State, { cost, estimated }: Totals): string {
  return joined(" ", dollars(cost, options), estimated && "(estimated)");
}
