// npm run soak -- [--seed N] [--rounds N] [--faults N] [--break NAME]
//
// The seed fixes the order of the faults; the moment at which each lands depends on the machine. A break is a name in
// BREAKS, and is found with --rounds 40 --faults 30, which deals every fault once.
import { rmSync } from "node:fs";
import { parseArgs } from "node:util";
import { changedCopy } from "../../test/harness/copies.js";
import { ROOT } from "../../test/harness/sandbox.js";
import { runSoak } from "./soak.js";

const WATCHDOG = /(?<=watchdog: setInterval\(\(\) => )void this\.wake\(\)/;
/** To show that the soak can fail: what it must report, and the edits to a copy of the package. */
const BREAKS = {
  gate: [
    /two rounds ran at once/,
    [WATCHDOG, '(this.enter({ is: "between" }), void this.wake())'],
    [/(?<=(?:this\.job|aborted) \|\| !)(?:this\.loop\.)?ctx\.isIdle\(\)/g, "true"],
  ],
  watchdog: [/was dead/, [WATCHDOG, "{}"]],
  restore: [/was dead/, [/await restore\(made, reason\)/, "await Promise.resolve()"]],
  slowdown: [/not slowed/, [/const SLOWDOWN = .*/, "const SLOWDOWN = { first: 0, most: 0 };"]],
  chain: [/not in the chain/, [/tree && !found\.committed,/, "false,"]],
  guard: [
    /protected file/,
    [/options\.protect \? await this\.protectedAmong/, "false ? await this.protectedAmong"],
  ],
};

const { values } = parseArgs({
  options: {
    seed: { type: "string", default: "1" },
    rounds: { type: "string", default: "2000" },
    faults: { type: "string", default: "200" },
    break: { type: "string" },
  },
});

function brokenCopy(name) {
  if (!BREAKS[name]) throw new Error(`--break takes one of: ${Object.keys(BREAKS).join(", ")}`);
  const { folder } = changedCopy(BREAKS[name].slice(1));
  process.on("exit", () => rmSync(folder, { recursive: true }));
  return folder;
}

const started = Date.now();
const { rounds, requests, played, violations } = await runSoak({
  seed: Number(values.seed),
  rounds: Number(values.rounds),
  faults: Number(values.faults),
  extension: values.break ? brokenCopy(values.break) : ROOT,
  log: console.log,
});
const seconds = Math.round((Date.now() - started) / 1000);
console.log(
  `Seed ${values.seed}: ${rounds} rounds, ${requests} requests, ${played.length} faults, ${seconds} s`,
);
console.log(violations.slice(0, 10).join("\n") || "Every invariant held.");
// With --break it is the soak that is tested, and it passes by finding the fault.
const expected = BREAKS[values.break]?.[0];
const passed = expected ? violations.some((text) => expected.test(text)) : violations.length === 0;
if (expected) console.log(`The soak ${passed ? "caught" : "MISSED"} the broken loop.`);
process.exitCode = passed ? 0 : 1;
