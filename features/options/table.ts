// The table of options. One row gives an option's stored type, parsing, default, rules, help, completion and echo.
import type { Static } from "typebox";
import { type Options, Refusal, TIME_UNIT } from "../../index.ts";
import {
  type Kind,
  METRIC,
  MODEL,
  MONEY,
  NOISE,
  PATH,
  PAUSE,
  SHELL,
  SPAN,
  SWITCH,
  TIMEOUT,
  type Value,
  WHOLE,
  WORDS,
} from "./kinds.ts";

export type Group = "Limits" | "Checking" | "Scores" | "Git" | "Running" | "Weak models";

export interface Option {
  group: Group;
  kind: Kind;
  help: string;
  default?: number;
  needs?: string[]; // One of these options must be set too.
  not?: string[];
  prose?: true; // The name is also a word that goals use, so in the middle of a goal it is text.
  family?: string; // An unknown option that starts with this was meant to be this one.
  elsewhere?: RegExp; // Matches the names that other tools have for this option.
}

const EVERY = new RegExp(
  String.raw`^(?:every )?\d[\d.]{0,9} ?${TIME_UNIT}(?:\d+${TIME_UNIT})?(?![^\s:,])|(?<!\S)(?:--|[—–])(?:every|interval)\b`,
  "i",
);

const TIMES = /^-[mn][ =]?\d+(?!\S)|(?<!\S)-[mn][ =]?\d+$/;
const CHECKED = { needs: ["check"], prose: true as const };

export const OPTIONS = {
  check: { group: "Checking", kind: SHELL, help: "run before round 1 and after each round" },
  "check-timeout": { group: "Checking", kind: TIMEOUT, help: "time allowed for the check", default: 120 },
  "until-done": {
    group: "Checking",
    kind: SWITCH,
    help: "stop when the check passes, or on LOOP_DONE",
    family: "until",
  },
  "until-claimed": {
    group: "Checking",
    kind: SWITCH,
    help: "stop on LOOP_DONE with a passing check",
    not: ["until-done"],
    prose: true,
    elsewhere: /(?<!\S)(?:--|[—–])completion[-_]?promise\b/i,
  },
  watch: {
    group: "Checking",
    kind: SWITCH,
    help: "call the model only while the check fails",
    not: ["until-done", "until-claimed"],
    ...CHECKED,
  },
  review: {
    group: "Checking",
    kind: MODEL,
    help: "have another model review the work",
    needs: ["check", "until-done", "until-claimed"],
  },
  allow: { group: "Checking", kind: WORDS, help: "let the model change these tests", ...CHECKED },
  minimize: {
    group: "Scores",
    kind: METRIC,
    help: "the score is NAME, and lower is better",
    not: ["maximize"],
    ...CHECKED,
  },
  maximize: { group: "Scores", kind: METRIC, help: "the score is NAME, and higher is better", ...CHECKED },
  noise: { group: "Scores", kind: NOISE, help: "ignore smaller changes of the score", ...CHECKED },
  patience: {
    group: "Limits",
    kind: WHOLE,
    help: "stop after N rounds without a new best",
    needs: ["check"],
  },

  checkpoint: { group: "Git", kind: SWITCH, help: "keep every round in git, off your branch", prose: true },
  "keep-best": { group: "Git", kind: SWITCH, help: "take back each round that is no better", ...CHECKED },
  protect: { group: "Git", kind: WORDS, help: "undo what a round does to these paths", prose: true },

  unstick: { group: "Weak models", kind: SWITCH, help: "detect a stuck model and intervene" },
  "rescue-model": {
    group: "Weak models",
    kind: MODEL,
    help: "lend a stuck worker this model for a round",
    family: "rescue",
  },
  prepare: { group: "Running", kind: SWITCH, help: "write GOAL.md and check.sh; do not loop" },

  max: { group: "Limits", kind: WHOLE, help: "stop after N rounds", family: "max", elsewhere: TIMES },
  "max-cost": { group: "Limits", kind: MONEY, help: "stop at this cost" },
  "max-time": { group: "Limits", kind: SPAN, help: "stop after this time" },
  delay: {
    group: "Running",
    kind: PAUSE,
    help: "pause between rounds, also over a restart",
    elsewhere: EVERY,
  },
  file: { group: "Running", kind: PATH, help: "a specification for the model to read" },
  model: { group: "Running", kind: MODEL, help: "switch to this model on starting" },
  "step-timeout": {
    group: "Running",
    kind: TIMEOUT,
    help: "abort a call or request that hangs",
    default: 1800,
  },
  fresh: { group: "Weak models", kind: SWITCH, help: "start each round from a short handover" },
} satisfies Record<string, Option>;

export type OptionName = keyof typeof OPTIONS;
export type LimitName = {
  [Name in OptionName]: (typeof OPTIONS)[Name]["group"] extends "Limits" ? Name : never;
}[OptionName];
/** Durations are in seconds, and models are `provider/id`. */
type OptionValues = { [Name in OptionName]?: Static<(typeof OPTIONS)[Name]["kind"]["stored"]> };
/** What a command line sets; `null` clears an option. */
export type Given = Partial<Record<OptionName, Value | null>>;

declare module "../../index.ts" {
  interface Options extends OptionValues {}
}

export const OPTION_ROWS = Object.entries(OPTIONS) as [OptionName, Option][];

export function optionNamed(name: string): Option | undefined {
  return OPTION_ROWS.find(([known]) => known === name)?.[1];
}

export function mergeOptions(kept: Options, given: Given): Options {
  const all: Partial<Record<string, Value | null>> = { ...kept, ...given };
  const options: Options = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null));
  for (const [name, { needs, not = [] }] of OPTION_ROWS) {
    if (!all[name]) continue;
    const rival = not.find((other) => all[other]);
    if (rival) throw new Refusal(`--${name} does not go with --${rival}. The value off clears either.`);
    // Under --prepare nothing is required, as that run may yet make what is needed.
    if (needs && !options.prepare && !needs.some((other) => all[other])) {
      throw new Refusal(`--${name} needs --${needs.join(" or --")}.`);
    }
  }
  return options;
}

export function echoOptions(options: Options): string {
  return OPTION_ROWS.flatMap(([name, { kind }]) => {
    const value = options[name];
    return value ? [`--${name} ${kind.write(value)}`.trimEnd()] : [];
  }).join(" ");
}

// What the options imply

export const hasLimit = (options: Options): boolean =>
  OPTION_ROWS.some(([name, { group }]) => group === "Limits" && options[name]);
export const endsWhenMet = (options: Options): boolean =>
  Boolean(options["until-done"] || options["until-claimed"]);
export const endsOnClaim = (options: Options): boolean =>
  Boolean(options["until-claimed"] || (options["until-done"] && !options.check));

export const figureName = (options: Options): string | undefined => options.minimize ?? options.maximize;
/** Whether each round is an attempt, which stays only if it outranks the best. */
export const keepsBest = (options: Options): boolean => Boolean(options["keep-best"]);
export const hasGuards = (options: Options): boolean => Boolean(options["keep-best"] || options.protect);
export const takesCheckpoints = (options: Options): boolean =>
  Boolean(options.checkpoint) || hasGuards(options);
export const unsticks = (options: Options): boolean => Boolean(options.unstick || options["rescue-model"]);
/** Whether the loop may replace the context by a handover at any time, so that the model has to keep a progress file. */
export const handsOver = (options: Options): boolean => Boolean(options.fresh) || unsticks(options);
/** Whether the loop always finds out from the working tree what a round has changed. */
export const countsFiles = (options: Options): boolean =>
  Boolean(options.check) || endsWhenMet(options) || takesCheckpoints(options) || unsticks(options);
