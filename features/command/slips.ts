// Guesses what a mistyped option or command was meant to be.
import { bareWords, clip, readVerb, Refusal } from "../../index.ts";
import { OPTION_ROWS, type OptionName } from "../options/table.ts";

export const OFFERED_VERBS =
  "status stats help stop end off-now off finish soft-stop pause resume run start".split(" ");

/** What follows `/loop-`. */
export const SUBCOMMANDS = ["branch", "tell", "off", "off-now"] as const;
export type Subcommand = (typeof SUBCOMMANDS)[number];

/** Equal but for one added, dropped or changed letter, or two swapped ones. */
function oneSlipApart(a: string, b: string): boolean {
  let i = 0;
  while (i < a.length && a[i] === b[i]) i++;
  const swapped = a[i] === b[i + 1] && a[i + 1] === b[i] && a.slice(i + 2) === b.slice(i + 2);
  const [restA, restB] = [a.slice(i + 1), b.slice(i + 1)];
  return swapped || restA === restB || restA === b.slice(i) || a.slice(i) === restB;
}

export function nearMiss(name: string, rows = OPTION_ROWS): OptionName | undefined {
  const letters = name.replace(/[-_]/g, "");
  const slip = rows.find(([known]) => oneSlipApart(letters, known.replace("-", "")));
  return (slip ?? rows.find(([, { family }]) => family && name.startsWith(family)))?.[0];
}

export function optionMeant(text: string): OptionName | undefined {
  return OPTION_ROWS.find(([, { elsewhere }]) => elsewhere?.test(text))?.[0];
}

export function unknownOption(typed: string, name: string): Refusal {
  const guess = optionMeant(typed) ?? nearMiss(name);
  const hint = guess ? `Did you mean --${guess}?` : "See /loop help.";
  return new Refusal(
    `Unknown option ${clip(typed.trim(), 40)}. ${hint} If it is part of the goal, put it in backticks.`,
  );
}

const KEY_ROWS = "qwertyuiop asdfghjkl zxcvbnm";

/** One letter is dropped, doubled or swapped with the next, or the key beside it was hit. */
function isMistyped(word: string, name: string): boolean {
  if (!oneSlipApart(word, name)) return false;
  const at = Array.from(word).findIndex((letter, i) => letter !== name[i]);
  if (at < 0 || word.length < name.length) return true;
  if (word.length > name.length) return word[at] === word[at - 1];
  return (
    word[at] === name[at + 1] ||
    Math.abs(KEY_ROWS.indexOf(word.charAt(at)) - KEY_ROWS.indexOf(name.charAt(at))) === 1
  );
}

/** The refusal of `/loop-NAME` where there is no such command, with a guess at what was meant. */
export function unknownCommand(name: string): Refusal {
  const words = name.toLowerCase().replace(/[-_]/g, " ");
  const guess = readVerb(words) ? words : (commandMeant(words)?.slice("/loop ".length) ?? words);
  const verb = readVerb(guess);
  const near = SUBCOMMANDS.find((known) => oneSlipApart(guess.replaceAll(" ", "-"), known));
  const stop = verb === "off" || verb === "off-now";
  const meant = stop ? "/loop-off or /loop-off-now" : verb ? `/loop ${verb}` : near && `/loop-${near}`;
  const hint = meant ? `Did you mean ${meant}?` : "/loop-off stops the loop, and /loop help has the rest.";
  return new Refusal(`There is no /loop-${clip(name, 40)}. ${hint} Nothing has changed.`);
}

/** The command that a goal is only a slip or a few letters away from. */
export function commandMeant(goal: string): string | undefined {
  const [word = "", ...rest] = bareWords(goal)
    .toLowerCase()
    .replace(/^[-/]+/, "")
    .split(" ");
  // "Mend it" and "Parse it" are goals, so before more words only a slip of the fingers counts.
  const slips = rest.length > 0 ? isMistyped : oneSlipApart;
  const isNear = (name: string): boolean =>
    word.length > 1 && (slips(word, name) || (word.length > 2 && name.startsWith(word)));
  const verbs = [...OFFERED_VERBS, "continue", "cancel", "quit", "abort"];
  const verb = verbs.find((name) => isNear(name) && readVerb([name, ...rest].join(" ")));
  const command = rest.length === 0 && SUBCOMMANDS.find(isNear);
  return verb ? `/loop ${verb}` : command ? `/loop-${command}` : undefined;
}
