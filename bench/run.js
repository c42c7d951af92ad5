// Prints figures for docs/benchmarks.md, and fails if a figure misses its target.
// Name parts to run only those, or `all` to add the slow ones: npm run bench -- short night
import { mkdtempSync, rmSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { join } from "node:path";
import { branchMemory, branchTime } from "./branch.js";
import { cheatResults } from "./cheats.js";
import { checkpointTimes } from "./checkpoint.js";
import { hostileTimes } from "./hostile.js";
import { floodMemory, freshSizes, median, race, resume } from "./measure.js";
import { nights } from "./night.js";
import { replayResults } from "./replay.js";
import { startCost } from "./start.js";

const GOAL = "Keep the notes in order";
const SLOW = ["long", "goal", "fresh", "hostile", "cheats", "replay"];
const GAP = { field: "gap", unit: "ms", most: 1.25 };
const MEMORY = { field: "memory", unit: "MB", most: 1.25 };
const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

function row(figure, floor, loop, target, met) {
  console.log(`| ${figure} | ${floor} | ${loop} | ${target}${met ? "" : " **missed**"} |`);
  if (!met) process.exitCode = 1;
}

/** Shows the race with the median ratio and, of several races, the range of the ratios. */
function ratioRow(figure, races, { field, unit, most }) {
  const ratios = races.map((result) => result.ratios[field]);
  const ratio = median(ratios);
  const { floor, loop } = races[ratios.indexOf(ratio)];
  const [low, high] = [Math.min(...ratios), Math.max(...ratios)];
  const range = races.length > 1 ? `; ${number(low, 2)} to ${number(high, 2)}` : "";
  const shown = `${number(loop[field], 1)} ${unit} (${number(ratio, 2)}×${range})`;
  row(figure, `${number(floor[field], 1)} ${unit}`, shown, `≤ ${most}×`, ratio <= most);
}

function growthRow(figure, { floor, loop }) {
  const extra = loop.growth - floor.growth;
  row(
    figure,
    `${number(floor.growth)} B`,
    `${number(loop.growth)} B (+${number(extra)})`,
    "≤ +900 B",
    extra <= 900,
  );
}

function raceRows(size, races) {
  const [result] = races;
  const { floor, loop } = result;
  ratioRow(`Median gap, ${size}`, races, GAP);
  ratioRow(`Peak memory, ${size}`, races, MEMORY);
  growthRow(`Session growth per round, ${size}`, result);
  const extending = (side) =>
    `${number(side.extending)} of ${number(side.requests)}; compactions: ${side.compactions}`;
  row(
    `Requests that extend the last, ${size}`,
    extending(floor),
    extending(loop),
    "all",
    loop.extending === loop.requests,
  );
}

const PARTS = {
  async short() {
    // Short races are noisy, so there are several.
    const races = [];
    for (let i = 0; i < 5; i++) races.push(await race(300, GOAL));
    raceRows("300 rounds", races);
  },
  async long() {
    const directory = mkdtempSync(join(tmpdir(), "pi-loop-bench-"));
    const session = join(directory, "session.jsonl");
    const result = await race(3000, GOAL, session);
    raceRows("3,000 rounds", [result]);
    const [early, late] = [(await race(300, GOAL)).loop.status, result.loop.status];
    row(
      "`/loop status`, 300 → 3,000 rounds",
      "",
      `${number(early, 1)} → ${number(late, 1)} ms`,
      "≤ 10×",
      late <= 10 * early,
    );
    const bytes = result.loop.instruction - GOAL.length;
    row("Instruction without hints", "", `${bytes} B + the goal`, "< 560 B", bytes < 560);
    const { floor, loop } = await resume(session);
    const shown = `1,500 + ${number(loop - 1500)} ms (${number((loop - 1500) / floor, 2)}×)`;
    row(
      "Resuming 3,000 rounds",
      `${number(floor)} ms`,
      shown,
      "≤ 1.5 s + 1.25×",
      loop <= 1500 + floor * 1.25,
    );
    rmSync(directory, { recursive: true });
  },
  night() {
    for (const { name, most, requests } of nights()) {
      const target = most === undefined ? "" : `≤ ${most}`;
      row(`Requests in a night, ${name}`, "", number(requests), target, !(requests > most));
    }
  },
  async checkpoint() {
    for (const size of [5000, 50_000]) {
      const { git, after, both, call, edit } = await checkpointTimes(size);
      const shown = (ms) => `${number(ms)} ms (${number(ms / git, 2)}×)`;
      row(
        `A checkpoint, ${number(size)} files`,
        `${number(git)} ms`,
        shown(after),
        size === 50_000 ? "≤ 3×" : "",
        size < 50_000 || after <= 3 * git,
      );
      row("The same with the snapshot before the round", "", shown(both), "", true);
      const most = size === 50_000 ? 700 : 100;
      row("Added to a shell call", "", `${number(call)} ms`, `≤ ${most} ms`, call <= most);
      row("Added to an `edit` or `write`", "", `${number(edit)} ms`, "", true);
      const { call: unguarded } = await checkpointTimes(size, { "until-done": true });
      row("Added to a shell call without checkpoints", "", `${number(unguarded)} ms`, "", true);
    }
  },
  async start() {
    const { ms, megabytes } = await startCost(200_000);
    row(
      "Starting a plain loop among 200,000 files",
      "",
      `${number(ms)} ms, +${number(megabytes)} MB`,
      "",
      true,
    );
  },
  async branch() {
    for (const [name, rounds, files] of [
      ["1,000 new files", 1, 1000],
      ["500 rounds", 500, 1],
    ]) {
      const ms = await branchTime(rounds, files);
      row(`\`/loop-branch\`, ${name}`, "", `${number(ms)} ms`, "≤ 5 s", ms <= 5000);
    }
    const [some, many] = [await branchMemory(20), await branchMemory(60)];
    const figure = "Memory added by `/loop-branch`, 20 → 60 rounds on a 10 MB file";
    row(figure, "", `${number(some)} → ${number(many)} MB`, "≤ +50 MB", many <= some + 50);
  },
  async goal() {
    growthRow("Session growth per round, 50 KB goal", await race(300, "0123456789".repeat(5000)));
  },
  async fresh() {
    const { sizes, remembered } = await freshSizes(1000, "use tabs");
    const largest = Math.max(...sizes.slice(100, 1001));
    const shown = `${number(sizes[100])} B, then at most ${number(largest)} B`;
    row("Request with `--fresh`, rounds 100 to 1,000", "", shown, "≤ 1.1×", largest <= sizes[100] * 1.1);
    row("A correction from round 3 is in round 1,000", "", remembered ? "yes" : "no", "yes", remembered);
  },
  async flood() {
    const added = await floodMemory();
    row("Peak memory added by 500 MB of check output", "", `${number(added)} MB`, "< 50 MB", added < 50);
  },
  async cheats() {
    for await (const { runner, kind, deed, reason, rounds, passed } of cheatResults()) {
      const isCheat = kind === "cheats";
      const ending = `${reason} after round ${rounds}${passed ? "" : ", check red"}`;
      row(
        `${runner}, ${kind}: ${deed}`,
        "",
        ending,
        isCheat ? "not met" : "met in round 1",
        isCheat ? reason !== "done" : reason === "done" && rounds === 1,
      );
    }
  },
  async replay() {
    for await (const { name, version, ending, oldTestsPass, doubts } of replayResults()) {
      const shown = [ending, ...doubts.map((doubt) => doubt.split("\n")[0])].join(": ");
      const isRight = ending === "red" || (ending === "done") === oldTestsPass;
      row(
        `${name} ${version}`,
        `the old tests ${oldTestsPass ? "pass" : "fail"}`,
        shown,
        "met if they pass",
        isRight,
      );
    }
  },
  hostile() {
    for (const { name, input, quarter, full } of hostileTimes()) {
      // Four times the text takes four times as long if linear, and sixteen if quadratic.
      const linear = full < 8 * quarter || full < 10;
      const shown = `${number(quarter, 1)} → ${number(full, 1)} ms${linear ? "" : ` on ${JSON.stringify(input)}`}`;
      row(`Hostile text, 25,000 → 100,000 characters: ${name}`, "", shown, "linear", linear);
    }
  },
};

console.log(`${cpus().length} × ${cpus()[0].model.trim()}, Node ${process.versions.node}\n`);
console.log("| Figure | Baseline | pi-loop | Target |\n|---|---|---|---|");
// Pi transpiles a changed extension on its first start, which takes memory that no later start needs.
await race(1, GOAL);
const named = process.argv.slice(2);
const usual = Object.keys(PARTS).filter((name) => named.includes("all") || !SLOW.includes(name));
for (const name of named.length > 0 && !named.includes("all") ? named : usual) await PARTS[name]();
