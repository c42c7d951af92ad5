// npm run soak -- [--seed N] [--rounds N] [--faults N] [--break NAME]
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { ROOT } from "../../test/harness/sandbox.js";
import { runSoak } from "./soak.js";

/** Edits to a copy of index.ts, to show that the soak can fail. */
const BREAKS = {
  gate: [
    / && ctx\.isIdle\(\);|(?<=signal\.aborted) \|\| !ctx\.isIdle\(\)/g,
    (code) => (code.endsWith(";") ? ";" : ""),
  ],
  watchdog: [/(?<=watchdog: setInterval\(\(\) =>) void this\.wake\(\)/, " {}"],
  restore: [/await commands\.open\(reason\);/, ""],
  brake: [/const BRAKE = .*/, "const BRAKE = { first: 0, most: 0 };"],
  chain: [/if \(tree && !found\.committed\) .*/, ""],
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
  const source = readFileSync(join(ROOT, "index.ts"), "utf8");
  if (!BREAKS[name]?.[0].test(source)) throw new Error(`index.ts has no "${name}" to break`);
  const directory = mkdtempSync(join(tmpdir(), "pi-loop-broken-"));
  process.on("exit", () => rmSync(directory, { recursive: true }));
  writeFileSync(join(directory, "index.ts"), source.replace(...BREAKS[name]));
  return join(directory, "index.ts");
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
console.log(
  violations.length > 0
    ? `${values.break ? "The broken loop was caught" : "FAILED"}\n${violations.slice(0, 10).join("\n")}`
    : "Every invariant held.",
);
// With --break it is the soak that is tested, and it passes by finding a violation.
process.exitCode = violations.length > 0 === Boolean(values.break) ? 0 : 1;
