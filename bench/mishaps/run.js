// Runs one job through a night's mishaps, with the lone file, the package and a shell loop.
// [EXTENSION=PATH] npm run bench:mishaps -- [--start COMMAND] [MISHAP …]
//
// A MISHAP is a name in mishaps.js. To add another extension, give its path and the command that starts it:
//   EXTENSION=../other npm run bench:mishaps -- --start '/other $goal'
//   EXTENSION=../other npm run bench:mishaps -- --start 'pi -p --continue -e "$EXTENSION" "/other $goal"'
// A command that begins with a slash is typed into Pi, and any other is run by the shell. Both may use $goal, $check
// and $budget.
import { basename, resolve } from "node:path";
import { parseArgs } from "node:util";
import { MISHAPS } from "./mishaps.js";
import { playNight } from "./night.js";
import { otherWay, WAYS } from "./ways.js";

const MISHAPS_AT_ONCE = 2;

const { values, positionals } = parseArgs({ allowPositionals: true, options: { start: { type: "string" } } });
const names = positionals.length > 0 ? positionals : Object.keys(MISHAPS);
const unknown = names.find((name) => !Object.hasOwn(MISHAPS, name));
if (unknown) throw new Error(`${unknown} is no mishap. They are: ${Object.keys(MISHAPS).join(", ")}.`);
const { EXTENSION } = process.env;
if (Boolean(EXTENSION) !== Boolean(values.start))
  throw new Error("Another extension needs both its path in EXTENSION and its command in --start.");
const ways = { ...WAYS };
if (EXTENSION) ways[`Other: ${basename(EXTENSION)}`] = otherWay(resolve(EXTENSION), values.start);

const line = (...cells) => `| ${cells.join(" | ")} |`;

function rowOf(title, way, { code, isTrue, standing, overspent, requests, tokens, seconds }) {
  const ended = code === undefined ? "still running" : `exit ${code}`;
  const over = overspent ? `, ${Math.round(overspent * 100)}% over the budget` : "";
  const truth = { true: "yes", false: "**no**", undefined: "" }[isTrue];
  return line(
    title,
    way,
    `${ended}, ${standing}${over}`,
    truth,
    requests,
    tokens.toLocaleString("en"),
    seconds,
  );
}

async function rowsOf(name) {
  const rows = Object.entries(ways).map(async ([way, start], i) => {
    const mishap = MISHAPS[name]();
    const result = await playNight(start, mishap);
    console.error(`${name}, ${way}: ${JSON.stringify(result)}`);
    return rowOf(i === 0 ? mishap.title : "", way, result);
  });
  return Promise.all(rows);
}

const [pending, played] = [[...names], new Map()];
async function work() {
  for (let name = pending.shift(); name; name = pending.shift()) played.set(name, await rowsOf(name));
}
await Promise.all(Array.from({ length: MISHAPS_AT_ONCE }, work));

const TITLES = ["Mishap", "Way", "How it ended", "Ending true", "Requests", "Uncached tokens", "Seconds"];
console.log(
  [line(...TITLES), `|${"---|".repeat(TITLES.length)}`, ...names.flatMap((name) => played.get(name))].join(
    "\n",
  ),
);
