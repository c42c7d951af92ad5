// `/loop help`, and completion.
import * as Tui from "@earendil-works/pi-tui";
import { COMMANDS, joinTruthy } from "../../index.ts";
import { type Group, type Option, OPTION_ROWS, type OptionName } from "../options/table.ts";
import { OFFERED_VERBS, type Subcommand } from "./slips.ts";

export const SUBCOMMAND_HELP: Record<Subcommand, { usage: string; description: string }> = {
  branch: { usage: "[NAME]", description: "Make a branch of the kept rounds" },
  tell: { usage: "<text>", description: "Send the loop a message, also from another Pi" },
  off: { usage: "", description: COMMANDS["loop-off"] },
  "off-now": { usage: "", description: COMMANDS["loop-off-now"] },
};

/** The four usual jobs. The README shows the same commands. */
export const SHORT_HELP = `Keep working
  /loop Improve the test coverage --max-cost 5
Fix until green
  /loop Fix the failing tests --check "npm test" --until-done
    --protect test --max-cost 5
Work through a list
  /loop Do every item in TODO.md --check "npm test" --until-claimed
    --max-cost 10
Improve a figure
  /loop Make the parser faster --check ./bench.sh --minimize time --noise 2%
    --keep-best --protect "bench.sh bench" --patience 10 --max-cost 20

/loop status     how it is going; /loop help all has every option
/loop-off        stop after this round
/loop-off-now    stop at once; Esc does not stop the loop`;

const GROUPS = ["Limits", "Checking", "Scores", "Git", "Running", "Weak models"] as const satisfies Group[];

function optionLine([name, { kind, help, default: usual }]: [OptionName, Option]): string {
  return joinTruthy(
    " ",
    `  --${name} ${kind.placeholder}`.padEnd(25),
    help,
    usual && `(${kind.write(usual)})`,
  );
}

/** The commands come last, and stopping last of all: a small screen shows only the end. */
export function fullHelp(): string {
  const groups = GROUPS.flatMap((title) => [
    title,
    ...OPTION_ROWS.filter(([, { group }]) => group === title).map(optionLine),
  ]);
  const commands = Object.entries(SUBCOMMAND_HELP).map(
    ([name, { usage, description }]) => `/loop-${name} ${usage}`.padEnd(26) + description.toLowerCase(),
  );
  return `${groups.join("\n")}
D is 90s, 10m, 1h30m or 2d. The value off clears an option.

/loop <goal> [options]    work on the goal until stopped
/loop [options]           the same, with the last goal
/loop status [all]        show how it is going, or every round and note
/loop pause               hold after this round; /loop goes on
${commands.join("\n")}`;
}

/** Pi replaces the whole argument with the item's value, so the value repeats what came before. */
export function complete(typed: string): Tui.AutocompleteItem[] | null {
  const word = typed.split(/\s/).at(-1) ?? "";
  const before = typed.slice(0, typed.length - word.length);
  const flags = OPTION_ROWS.map(([name, { help }]) => ({ label: `--${name}`, description: help }));
  const verbs = before ? [] : [...OFFERED_VERBS, "prepare"].map((label) => ({ label }));
  const items = [...verbs, ...flags].filter(({ label }) => label.startsWith(word));
  // Enter accepts an open list, so a bare /loop or a finished word must not open one.
  if (!word || items.some(({ label }) => label === word)) return null;
  return items.map((item) => ({ ...item, value: before + item.label }));
}
