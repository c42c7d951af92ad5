// --max, --max-cost, --max-time and --patience: how much of each is used.
import {
  type EndingRow,
  type Facts,
  joinTruthy,
  type MaybeText,
  type Options,
  plural,
  type State,
} from "../../index.ts";
import { hasLimit, type LimitName } from "../options/table.ts";
import type { Totals } from "../rounds/ledger.ts";
import { clockTime, roughly } from "../util/text.ts";

declare module "../../index.ts" {
  interface Facts {
    totals?: Totals;
  }
}

type Usage = Pick<Facts, "now" | "totals">;

export function answeredRounds(state: State): number {
  return state.iteration - state.base - (state.open ? 1 : 0);
}

export const isLastRound = ({ iteration, base, options }: State): boolean =>
  iteration - base >= (options.max ?? Infinity);

interface LimitRow {
  reason: string; // The name of its ending, which is the `reason` of the result.
  used(state: State, usage: Usage): number;
  amount(left: number): string; // What is left of it, in words.
  cuts?: Facts["cuts"]; // Without this, the running round may finish.
}

/** One row for each option of the group "Limits". If several are reached, the first is the ending. */
const LIMITS = {
  max: { reason: "rounds", used: answeredRounds, amount: (left) => plural(left, "round") },
  // Tool calls that have been paid for may finish: money only stops the next request.
  "max-cost": {
    reason: "cost",
    used: (_state, { totals }) => totals?.cost ?? 0,
    amount: (left) => `$${left.toFixed(2)}`,
    cuts: "request",
  },
  "max-time": {
    reason: "time",
    used: ({ startedAt }, { now }) => (now - startedAt) / 1000,
    amount: roughly,
    cuts: "now",
  },
  patience: { reason: "plateau", used: ({ flat }) => flat, amount: (left) => plural(left, "round") },
} as const satisfies Record<LimitName, LimitRow>;

const LIMIT_ROWS = Object.entries(LIMITS) as [LimitName, LimitRow][];

export const LIMIT_ENDINGS = Object.fromEntries(
  LIMIT_ROWS.map(([name, { reason }]): [string, EndingRow] => [
    reason,
    {
      says: `the --${name} limit was reached`,
      when: (state, facts) => isUsedUp(name, state, facts),
      exit: "limit",
    },
  ]),
) as Record<(typeof LIMITS)[LimitName]["reason"], EndingRow>;

export function isUsedUp(name: LimitName, state: State, usage: Usage): boolean {
  // A sum of cents in floating point can fall just short of the limit that it equals.
  return LIMITS[name].used(state, usage) >= (state.options[name] ?? Infinity) - 1e-9;
}

/** How soon the limits that are used up cut a round short. */
export function limitCuts(state: State, usage: Usage): Facts["cuts"] {
  const all = LIMIT_ROWS.flatMap(([name, { cuts }]) => (cuts && isUsedUp(name, state, usage) ? cuts : []));
  return all.includes("now") ? "now" : all[0];
}

/** What is left of the limit of which the largest share is used. */
export function nearestLimit(state: State, usage: Usage): string {
  const shares = LIMIT_ROWS.flatMap(([name, row]) => {
    const [limit, used] = [state.options[name], row.used(state, usage)];
    return limit
      ? { share: used / limit, text: `${row.amount(Math.max(0, limit - used))} left of --${name}` }
      : [];
  });
  return shares.toSorted((a, b) => b.share - a.share)[0]?.text ?? "no limit";
}

/** What the notice at the start says of limits: that there is none, or that one is used up already. */
export function limitNotice(state: State, usage: Usage): MaybeText {
  if (!hasLimit(state.options)) return "It has no limit. /loop --max N or /loop --max-cost USD sets one.";
  if (!LIMIT_ROWS.some(([name]) => isUsedUp(name, state, usage))) return undefined;
  const since = clockTime(state.startedAt, usage.now);
  return `A limit is used up already, as it counts from ${since}. Once the loop is off, /loop grants it anew.`;
}

export function dollars(cost: number, options: Options): string {
  return joinTruthy("/", `$${cost.toFixed(2)}`, options["max-cost"] && `$${options["max-cost"]}`);
}

export function usedSoFar(state: State, totals: Totals, and = ", "): string {
  return plural(answeredRounds(state), "round") + and + costSoFar(state, totals);
}

export function costSoFar({ options }: State, { cost, estimated }: Totals): string {
  return joinTruthy(" ", dollars(cost, options), estimated && "(estimated)");
}
